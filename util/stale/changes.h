// The ways in which the pages behind an address can change.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace keel::stale {

struct Trial {
  size_t size;
  size_t rounds;
  // Moves new content through the buffer, and counts it if the wrong bytes arrive.
  std::function<void(std::byte*)> use;
  // Sends the buffer as it is.
  std::function<void(std::byte*)> prime;
};

struct Change {
  const char* name;
  // Whether keel should cache such memory, or else copy it.
  bool cacheable;
  // Calls `use` once per round, each time after a change. Returns false if this system lacks it.
  bool (*run)(const Trial& trial);
};

std::span<const Change> changes();

}  // namespace keel::stale

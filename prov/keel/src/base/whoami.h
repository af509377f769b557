// What tells this process from the others of its job.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>

namespace keel {

// It allocates nothing, so that a warning about memory can have it.
struct Whoami {
  Whoami() noexcept;

  // As in "host=a pid=1 rank=0".
  std::array<char, 128> text() const noexcept;

  char host[65] = {};
  pid_t pid;
  // As the launcher has set it, if at all.
  std::optional<unsigned> rank;
};

}  // namespace keel

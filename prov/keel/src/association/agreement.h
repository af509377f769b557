// The settings that a job's ranks must have in common, though a difference fails no handshake.
#pragma once

#include <array>

#include "base/settings.h"

namespace keel::association {

// As a hello carries them.
struct SharedSettings {
  static constexpr uint32_t kUnset = UINT32_MAX;

  static SharedSettings of(const Settings& settings) noexcept;
  // Tells the user of each setting that differs, once in a process.
  void compare(const SharedSettings& peers,
               const std::function<std::string()>& peer) const noexcept;

  // The peer timeout in milliseconds, the traffic class, the service level, and one to spare.
  std::array<uint32_t, 4> values{kUnset, kUnset, kUnset, kUnset};
};

}  // namespace keel::association

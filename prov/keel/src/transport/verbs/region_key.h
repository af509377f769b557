// The key of a region that its device serves: an rkey, in the 64 bits that the application sees.
#pragma once

#include <cstdint>
#include <optional>

namespace keel::verbs {

// From the top: a set bit, which keel's other keys lack; 15 bits that check the rest, so that a
// damaged key does not reach another region; the offset; and the rkey.
struct RegionKey {
  static std::optional<RegionKey> parse(uint64_t key) {
    const RegionKey parts{static_cast<uint32_t>(key), static_cast<uint16_t>(key >> 32)};
    return parts.word() == key ? std::optional(parts) : std::nullopt;
  }
  uint64_t word() const {
    const uint64_t low = uint64_t{offset} << 32 | rkey;
    return uint64_t{1} << 63 | (low * 0x9e3779b97f4a7c15 >> 49) << 48 | low;
  }

  uint32_t rkey;
  // What the device's addresses are ahead of the application's. They must lie in a page as the
  // memory does, so a region that is addressed by offset begins a little above 0.
  uint16_t offset;
};

}  // namespace keel::verbs

// The key of a region that its device serves: an rkey, in the 64 bits that the application sees.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace keel::verbs {

// From the top: a set bit, which keel's other keys lack; whether the region is addressed by offset;
// 30 more bits; and the rkey, which many devices merely count up.
//
// By offset, the 30 bits say where the region lies among the device's addresses. They are random
// but for its place in a page, so the device itself refuses a guess. By address, the device can
// check only the rkey and the address. Then 16 bits are random, which the process checks, and 14
// check the rest, so that a damaged key does not reach another region.
class RegionKey {
 public:
  static std::optional<RegionKey> parse(uint64_t word) {
    const bool is_sound =
        (word & kByOffset) != 0 ? (word & kFormatBit) != 0 : checked(word) == word;
    return is_sound ? std::optional(RegionKey(word)) : std::nullopt;
  }
  static RegionKey by_address(uint32_t rkey, uint64_t random) {
    return RegionKey(checked(random << 32 | rkey));
  }
  // The result lacks its rkey, since the registration must first be made at the key's `bias`.
  static RegionKey by_offset(uint16_t place_in_page, size_t page_size, uint64_t random) {
    return RegionKey(kFormatBit | kByOffset | ((random & ~(page_size - 1)) | place_in_page) << 32);
  }
  RegionKey with_rkey(uint32_t rkey) const { return RegionKey(word_ | rkey); }

  uint64_t word() const { return word_; }
  uint32_t rkey() const { return static_cast<uint32_t>(word_); }
  // What must be added to the application's address to get the device's.
  uint64_t bias() const {
    return (word_ & kByOffset) != 0 ? (word_ & kUpperBits) | (word_ >> 32 & 0xffff) : 0;
  }

 private:
  static constexpr uint64_t kFormatBit = uint64_t{1} << 63;
  static constexpr uint64_t kByOffset = uint64_t{1} << 62;
  static constexpr uint64_t kUpperBits = uint64_t{0x3fff} << 48;

  explicit RegionKey(uint64_t word) : word_(word) {}
  static uint64_t checked(uint64_t word) {
    const uint64_t low = word << 16 >> 16;
    return kFormatBit | (low * 0x9e3779b97f4a7c15 >> 50) << 48 | low;
  }

  uint64_t word_;
};

}  // namespace keel::verbs

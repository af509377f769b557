// Test data in which every word depends on its position and on a seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace keel::client {

inline uint64_t pattern_word(uint64_t seed, size_t offset) {
  return (seed + 1) * 0x9e3779b97f4a7c15 + offset * 0x2545f4914f6cdd1d;
}

inline void fill_pattern(void* data, size_t size, uint64_t seed) {
  auto* bytes = static_cast<std::byte*>(data);
  size_t offset = 0;
  for (; offset + 8 <= size; offset += 8) {
    const uint64_t word = pattern_word(seed, offset);
    std::memcpy(bytes + offset, &word, 8);
  }
  const uint64_t last = pattern_word(seed, offset);
  if (offset < size) std::memcpy(bytes + offset, &last, size % 8);
}

inline bool has_pattern(const void* data, size_t size, uint64_t seed) {
  const auto* bytes = static_cast<const std::byte*>(data);
  uint64_t differences = 0;
  size_t offset = 0;
  for (; offset + 8 <= size; offset += 8) {
    uint64_t word;
    std::memcpy(&word, bytes + offset, 8);
    differences |= word ^ pattern_word(seed, offset);
  }
  uint64_t last = pattern_word(seed, offset);
  if (offset < size) std::memcpy(&last, bytes + offset, size % 8);
  return differences == 0 && last == pattern_word(seed, offset);
}

}  // namespace keel::client

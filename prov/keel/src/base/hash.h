// Mixing and random numbers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace keel {

// Spreads every input bit over the result. Not cryptographic.
constexpr uint64_t mix(uint64_t value) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 32)) * kGoldenRatio;
  value = (value ^ (value >> 29)) * kGoldenRatio;
  return value ^ (value >> 32);
}

// Part of the wire format: both ends must compute the same value, which rules out std::hash.
uint64_t hash_bytes(const void* data, size_t size, uint64_t seed = 0);

// From the kernel, and never 0.
uint64_t random_id();

}  // namespace keel

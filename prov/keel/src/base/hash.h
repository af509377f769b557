// Mixing, digests and random numbers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace keel {

// Spreads every input bit over the result. Not cryptographic.
constexpr uint64_t mix(uint64_t value) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 32)) * kGoldenRatio;
  value = (value ^ (value >> 29)) * kGoldenRatio;
  return value ^ (value >> 32);
}

auto object_bytes(const auto& object) { return std::as_bytes(std::span(&object, 1)); }

// SipHash with a key of zeros. Both ends must compute the same value, which rules out std::hash.
uint64_t hash_bytes(const void* data, size_t size);

// Cryptographic: it tells nothing of its input, and cannot be made without the key. A key has 16 to
// 64 bytes, or none.
using Digest = std::array<uint8_t, 16>;
Digest digest_of(std::span<const std::byte> data, std::span<const std::byte> key = {});
// Compares in constant time.
bool is_same_digest(const Digest& one, const Digest& other);

// From the kernel.
void fill_randomly(std::span<uint8_t> bytes);
// Never 0.
uint64_t random_id();

}  // namespace keel

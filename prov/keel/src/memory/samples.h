// A few words of a buffer that stand for all of it, so that a sink can tell whether a device has
// moved the bytes that the two processes see.
//
// A device works on the pages that were pinned, and some changes replace those with no event, as
// MADV_GUARD_INSTALL does. Old pages at the source show if a sampled word has changed since. Old
// pages at the sink always show, since the sink first spoils its own sampled words.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>

#include "base/hash.h"

namespace keel::memory {

class Samples {
 public:
  // Each may cost a cache miss, and a transfer touches them three times.
  static constexpr size_t kCount = 12;
  static constexpr size_t kSmallestSize = 4096;
  using Words = std::array<uint64_t, kCount>;
  // Never 0, which stands for none.
  using Digest = uint32_t;

  // The samples are the first word, the last word, and evenly spaced words that the seed shifts.
  Samples(size_t size, uint64_t seed)
      : last_(size - sizeof(uint64_t)),
        stride_(last_ / (kCount - 1)),
        phase_(mix(seed) % (stride_ - sizeof(uint64_t))) {}

  size_t offset(size_t index) const {
    return index == 0 ? 0 : index == kCount - 1 ? last_ : index * stride_ + phase_;
  }

  Words read(const std::byte* data) const {
    Words words;
    for (size_t i = 0; i < kCount; ++i) std::memcpy(&words[i], data + offset(i), sizeof words[i]);
    return words;
  }

  // Spoils the sampled words. A second call restores them.
  void toggle(std::byte* data) const {
    Words words = read(data);
    for (size_t i = 0; i < kCount; ++i) {
      words[i] ^= mix(i + 1);
      std::memcpy(data + offset(i), &words[i], sizeof words[i]);
    }
  }

  static Digest digest_of(const Words& words) {
    uint64_t sum = 0;
    for (size_t i = 0; i < kCount; ++i) sum += mix(words[i] ^ mix(~i));
    return static_cast<Digest>(sum >> 32) | 1;
  }

 private:
  const size_t last_;
  const size_t stride_;
  const size_t phase_;
};

}  // namespace keel::memory

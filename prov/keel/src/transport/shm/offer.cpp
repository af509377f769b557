#include "transport/shm/offer.h"

#include "base/hash.h"

namespace keel::shm {
namespace {

// For a polling reader to see the offer, and then to fetch it.
constexpr Nanos kClaimPatience = 1500;
constexpr Nanos kFetchPatience = 20 * kMicrosecond;

}  // namespace

bool settle_offer(Slot& slot, const std::byte* payload, std::byte* room, size_t size) noexcept {
  const std::atomic_ref<OfferState> state = offer_state(slot);
  for (const Nanos start = now();;) {
    // Acquire, so that our caller's next write follows the reader's fetch.
    const OfferState seen = state.load(std::memory_order_acquire);
    if (seen == OfferState::taken) return true;
    if (seen == OfferState::refused ||
        now() - start > (seen == OfferState::claimed ? kFetchPatience : kClaimPatience))
      break;
  }
  std::memcpy(room, payload, size);
  return state.exchange(OfferState::copied) == OfferState::taken;
}

bool Repeats::is_repeat(const std::byte* data, size_t size) noexcept {
  constexpr size_t kSamples = 4;
  if (size < sizeof(uint64_t)) return false;
  uint64_t print = mix(reinterpret_cast<uintptr_t>(data));
  uint64_t& last = prints_[print % prints_.size()];
  for (size_t sample = 0; sample < kSamples; ++sample) {
    uint64_t word = 0;
    std::memcpy(&word, data + (size - sizeof word) / (kSamples - 1) * sample, sizeof word);
    print = mix(print ^ word);
  }
  return std::exchange(last, print) == print;
}

}  // namespace keel::shm

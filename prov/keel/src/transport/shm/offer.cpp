#include "transport/shm/offer.h"

#include "base/assert.h"
#include "base/hash.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

// A debug build is unoptimised and may be instrumented, so its reader would hardly ever be in time.
constexpr Nanos kSlowdown = kDebugBuild ? 20 : 1;
// How long the writer waits for a polling reader to claim an offer.
constexpr Nanos kClaimPatience = kSlowdown * 1500;
// How long the writer waits in all, if the reader has claimed the offer.
constexpr Nanos kFetchPatience = kSlowdown * 20 * kMicrosecond;

}  // namespace

bool finish_offer(Slot& slot, const std::byte* payload, std::byte* room, size_t size) noexcept {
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

// Both sides wait while an offer is fetched, whereas in a stream of packets they copy side by side.
// So only a message that answers the peer is offered.
bool Link::try_offer(const PacketHeader& header, const IoList& message, Range part) noexcept {
  if (!message.contiguous() || !is_reached_directly() || is_to_self() ||
      !out_.advice().admits_trials)
    return false;
  const bool continues = std::exchange(was_offer_taken_, false);
  if (part.start != 0 ? !continues
                      : std::exchange(read_at_offer_, in_.packets_taken()) == in_.packets_taken() ||
                            !transport_.repeats_.is_repeat(message.front(), message.size()) ||
                            !offer_trials_.plan(out_.advice().prefers_offers))
    return false;
  const auto size = static_cast<uint32_t>(part.size());
  std::byte* room = attention() == 0 ? out_.reserve(size) : nullptr;
  if (room == nullptr) return false;
  const std::byte* payload = message.front() + part.start;
  out_.commit(header, size,
              {.bounce_offset = kOfferSentinel, .offered = reinterpret_cast<uintptr_t>(payload)});
  was_offer_taken_ = finish_offer(out_.last_slot(), payload, room, size);
  stats_.shm_offered_bytes += size;
  heed(out_.segment()->attention);
  return true;
}

bool Link::fetch(Packet& packet, uint64_t address) noexcept {
  std::byte* own = transport_.fetched_;
  const Nanos start = now();
  const Fetch outcome = fetch_offer(in_.last_slot(), [&] {
    if (memory_.allowed() && memory_.read(own, address, packet.size)) return true;
    note_refusal();
    return false;
  });
  if (outcome == Fetch::pending) {
    // The offer's writer has died inside its send call, and so has reported nothing as sent.
    if (state == State::closing) is_aborted = true;
    return false;
  }
  std::optional<Nanos> elapsed;
  if (outcome == Fetch::taken) {
    elapsed = now() - start;
    packet.payload = own;
    stats_.shm_fetched_bytes += packet.size;
  }
  CopyChooser::record_offer(choices_, packet.size, elapsed);
  advise();
  return true;
}

// The writer has its payload back, so the ring must hold it for the next try. A writer that is
// still copying writes the same bytes.
void Link::keep_fetched(const Packet& packet, const std::byte* room) noexcept {
  if (packet.payload != room)
    std::memcpy(const_cast<std::byte*>(room), packet.payload, packet.size);
}

}  // namespace keel::shm

// Single copy for an eager packet, without making its sender wait for the receiver.
//
// The writer takes room in the ring, but first offers the payload where it lies. A reader that is
// polling fetches it from there. If none does at once, the writer fills the room after all. So the
// payload is free again when the send call returns, and the reader never needs the writer's help.
#pragma once

#include <array>

#include "transport/shm/ring.h"

namespace keel::shm {

// Below this, no system call beats a copy.
constexpr uint32_t kSmallestOffer = 8 << 10;

// The writer's part, for a packet that it has published. Returns whether the reader has taken the
// payload. Otherwise the payload is in `room`.
bool finish_offer(Slot& slot, const std::byte* payload, std::byte* room, size_t size) noexcept;

enum class Fetch {
  // The payload is in the reader's own buffer.
  taken,
  // The payload is in the ring.
  copied,
  // The reader could not fetch it, and the writer has yet to copy it.
  pending,
};

// The reader's part. `read` fetches the payload, and returns whether that worked. The fetched bytes
// count only if the writer was still waiting afterwards, since its caller may change them once it
// stops. The exchanges on the offer's state order the fetch before such a change, and make the
// writer's copy in the ring visible.
template <class Read>
Fetch fetch_offer(Slot& slot, Read read) noexcept {
  const std::atomic_ref<OfferState> state = offer_state(slot);
  OfferState seen = OfferState::open;
  if (state.compare_exchange_strong(seen, OfferState::claimed)) {
    const bool has_read = read();
    seen = OfferState::claimed;
    if (state.compare_exchange_strong(seen, has_read ? OfferState::taken : OfferState::refused))
      return has_read ? Fetch::taken : Fetch::pending;
  }
  return seen == OfferState::refused ? Fetch::pending : Fetch::copied;
}

// Guesses whether a buffer holds what it held when it was last sent. The reader's cache may then
// have the bytes still, which makes single copy several times as fast. A wrong guess costs only
// time.
class Repeats {
 public:
  bool is_repeat(const std::byte* data, size_t size) noexcept;

 private:
  std::array<uint64_t, 16> prints_{};
};

}  // namespace keel::shm

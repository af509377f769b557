#include "transport/shm/link.h"

#include "base/log.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

// An empty ring holds a message of this size whole, so its sender is free to compute.
constexpr size_t kDefaultEagerLimit = 32 << 10;

}  // namespace

Link::Link(Transport& transport, const Address& peer, BounceBuffer* bounce,
           const Settings& settings, Stats& stats)
    : keel::Link(Kind::shm, peer), transport_(transport), stats_(stats), bulk_(bounce) {
  packet_limit = kPacketLimit;
  chunk_size = kPacketLimit;
  eager_limit = static_cast<uint32_t>(settings.eager_limit.value_or(kDefaultEagerLimit));
}

// The read-modify-write orders the packet before the look at `sleeping`, and the sleeper sets
// that before it looks at the bits, so one of the two sees the other.
void Link::ring_doorbell(uint32_t request) {
  if (request == RingSegment::kReaderGone) return peer_closed();
  if (peer_doorbell_ != nullptr) peer_doorbell_->bits.fetch_or(uint64_t{1} << ((request - 1) % 64));
  wake_peer();
}

void Link::wake_peer() {
  if (peer_doorbell_ == nullptr ||
      (peer_doorbell_->sleeping.load() != 0 && peer_doorbell_->sleeping.exchange(0) != 0))
    transport_.wake(*this);
}

void Link::peer_closed() {
  transport_.close(*this, {FI_ESHUTDOWN, "the peer closed its endpoint"});
}

void Link::abort(Error cause) {
  aborted_ = true;
  transport_.close(*this, std::move(cause));
}

void Link::reject_packet() {
  abort({FI_EIO, "the peer's ring holds a packet of an impossible size or place"});
}

bool Link::can_be_written() const {
  return state == State::ready && examined() && guards_.has_free() &&
         in_.segment()->can_single_copy.load(std::memory_order_relaxed) != 0;
}

// The peer decides whether it may read, so an address is all that a reader needs.
RemoteKey Link::make_rkey(std::byte* data, Access access) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (access == Access::read) return {{address, 0}};
  const uint64_t ticket = can_be_written() ? guards_.open(*out_.segment()) : 0;
  return ticket != 0 ? RemoteKey{{address, ticket}} : RemoteKey{};
}

bool Link::recall(const RemoteKey& rkey) {
  return WriteGuards::recall(*out_.segment(), rkey.buffer.key);
}

bool Link::was_written(const RemoteKey& rkey) const {
  return WriteGuards::was_written(*out_.segment(), rkey.buffer.key);
}

void Link::release_rkey(const RemoteKey& rkey) {
  if (rkey.buffer.key != 0) guards_.shut(*out_.segment(), rkey.buffer.key, peer_is_dead_);
}

Direct Link::read(std::byte* to, size_t size, RemoteBuffer from) {
  if (!memory_.allowed()) return Direct::refused;
  // A peer that has dropped the link has given its buffers back to its application.
  const bool copied =
      memory_.read(to, from.address, size) &&
      (out_.segment() == nullptr || out_.segment()->attention.load() != RingSegment::kReaderGone);
  return account(copied, size);
}

Direct Link::write(const std::byte* from, size_t size, RemoteBuffer to) {
  if (!memory_.allowed()) return Direct::refused;
  WriteGuard& guard = WriteGuards::guard_of(*in_.segment(), to.key);
  return account(memory_.write(guard, to.key, from, to.address, size), size);
}

Direct Link::account(bool copied, size_t size) {
  if (copied) {
    stats_.shm_single_copy_bytes += size;
    return Direct::finished;
  }
  if (!memory_.allowed()) {
    if (out_.segment() != nullptr) out_.segment()->can_single_copy.store(0);
    log::info(format("peer %s: %s", remote.text().c_str(), reason().c_str()));
  }
  return Direct::refused;
}

std::string Link::reason() const {
  const std::string met = route_ == Route::directory ? "same node and meeting directory"
                                                     : "same node and network namespace";
  if (!examined()) return met + "; the peer has not answered yet";
  if (memory_.allowed()) return met + "; a trial read of the peer's memory succeeded";
  return met + "; no single copy: " + memory_.refusal();
}

}  // namespace keel::shm

#include "transport/shm/link.h"

#include "base/log.h"
#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

// An empty ring holds a message of this size whole, so its sender is free to compute.
constexpr size_t kDefaultEagerLimit = 32 << 10;
// The key of a buffer to be read says whether it seems unchanged since it was last sent. Its higher
// bits hold the ring's `read_epoch`.
constexpr uint64_t kRepeatKey = 1;
constexpr Nanos kProbeInterval = 500 * kMillisecond;
// A probe takes three system calls, so only this many idle peers get one in each interval.
constexpr size_t kIdleProbesPerInterval = 32;

}  // namespace

Link::Link(Transport& transport, const Address& peer, const TransportContext& context)
    : keel::Link(peer, context.stats.shm_eager_bytes, context.stats.shm_pipelined_bytes),
      transport_(transport),
      stats_(context.stats),
      last_probe_(context.clock.coarse_now()) {
  caps.packet_limit = kPacketLimit;
  caps.eager_fragment = kEagerFragment;
  caps.eager_limit =
      static_cast<uint32_t>(context.settings.eager_limit.value_or(kDefaultEagerLimit));
  caps.direct_needs_cpu = true;
  direct = this;
}

bool Link::is_to_self() const { return remote.id == transport_.context_.self.id; }

// The read-modify-write orders the packet before the look at `sleeping`, and the sleeper sets
// `sleeping` before it looks at `bits`, so one of the two sees the other.
void Link::ring_doorbell(uint32_t request) noexcept {
  if (request == RingSegment::kReaderGone) return peer_left();
  if (peer_doorbell_ != nullptr) peer_doorbell_->bits.fetch_or(uint64_t{1} << ((request - 1) % 64));
  wake_peer();
}

void Link::wake_peer() noexcept {
  if (peer_doorbell_ == nullptr ||
      (peer_doorbell_->sleeping.load() != 0 && peer_doorbell_->sleeping.exchange(0) != 0))
    transport_.wake(*this);
}

LinkActivity Link::activity() const noexcept {
  const uint64_t count = uint64_t{hello_sent_ ? out_.packets_read() : 0} << 32 |
                         (is_receiving ? in_.packets_taken() : 0);
  return {count, count, count, hello_sent_ ? std::optional(!out_.is_all_read()) : std::nullopt};
}

// An initiator that awaits its answer nudges too, since the peer may have accepted before the
// hello.
bool Link::nudge() noexcept {
  if (state == State::closing || !has_connected() || is_to_self()) return false;
  return (peer_doorbell_ == nullptr ||
          peer_doorbell_->is_copying.load(std::memory_order_relaxed) == 0) &&
         transport_.bootstrap_->wake(remote, route_);
}

void Link::check_liveness(Nanos time, bool awaited) noexcept {
  if (state != State::ready || is_to_self()) return;
  if (attention() == RingSegment::kReaderGone) return peer_left();
  if (is_receiving && peer_doorbell_->has_closed.load() != 0) fate = Fate::closed;
  if (is_receiving && watch_ == PollState::parked && in_.has_packet())
    transport_.start_polling(*this);
  size_t intervals = awaited || blocked_ ? 1 : 1 + transport_.link_count_ / kIdleProbesPerInterval;
  // A server's clients may die faster than these rare probes would find them, so a new link is
  // probed more often.
  if (remote.has(Address::kNamed)) intervals = std::min(intervals, size_t{1} << probes_);
  if (time - last_probe_ < kProbeInterval * static_cast<Nanos>(intervals)) return;
  last_probe_ = time;
  probes_ = std::min<uint8_t>(probes_ + 1, 32);
  presence_ = transport_.bootstrap_->presence(remote.id, route_);
  if (presence_ != Presence::listening) peer_left();
}

// The cause is filled in last, since a hello that tells more may still be waiting.
void Link::peer_left() noexcept {
  if (state == State::closing) return;
  has_peer_left_ = true;
  transport_.close(*this, {});
}

void Link::explain_departure() noexcept {
  if (!is_receiving && !hello_sent_) {
    // Nothing has been sent, so the worker may try every transport afresh.
    failure = {FI_EAGAIN, "the peer accepts no connections"};
    return;
  }
  const bool has_said_goodbye = is_receiving && peer_doorbell_->has_closed.load() != 0;
  fate = has_said_goodbye                 ? Fate::closed
         : is_receiving || remote.id == 0 ? Fate::failed
         : has_file_                      ? transport_.bootstrap_->fate_of(remote.id)
                                          : Fate::unknown;
  if (fate == Fate::closed) {
    failure = peer_has_closed();
  } else if (hello_sent_ && attention() == RingSegment::kReaderGone) {
    failure = {FI_ECONNRESET, "the peer dropped the link; its log says why"};
  } else {
    failure = {FI_ECONNRESET, "the peer's process has ended"};
  }
}

Error Link::shortage() const noexcept {
  if (state != State::connecting) return {};
  // The peer may be unable to answer until we do.
  return has_connected() ? transport_.accept_shortage_ : transport_.hello_shortage();
}

bool Link::say_goodbye() noexcept {
  transport_.doorbell_->has_closed.store(1);
  return true;
}

void Link::drop_buffers() noexcept {
  if (out_.segment() == nullptr) return;
  guards_.revoke_all(*out_.segment());
  ++out_.segment()->read_epoch;
}

void Link::abort(Error cause) noexcept {
  is_aborted = true;
  transport_.close(*this, std::move(cause));
}

bool Link::probe() noexcept {
  if (state != State::closing && !(hello_sent_ && attention() == RingSegment::kReaderGone) &&
      transport_.bootstrap_->presence(remote.id, route_) == Presence::listening)
    return false;
  peer_left();
  return true;
}

// A thread that is stopped is not inside a system call, and will find its guard revoked.
bool Link::is_halted() noexcept {
  return out_.segment() == nullptr || !guards_.has_writer(*out_.segment()) ||
         transport_.bootstrap_->presence(remote.id, route_) != Presence::listening ||
         is_stopped(memory_.pid());
}

void Link::reject_packet() noexcept {
  abort({FI_EIO, "the peer's ring holds a packet of an impossible size or place"});
}

// Adds the reader's half to the writer's time. Only fetching the payload is timed: what the
// protocols then do with it is no staging's fault.
void Link::time_packet(Packet packet, BulkNote note) noexcept {
  if (note.staging != Staging::ring && advice_.admits_trials &&
      !std::exchange(has_seen_bounce_, true))
    populate_bounce(in_.bounce());
  const Nanos start = now();
  touch_every(kLine, packet.payload, packet.size);
  transport_.chooser_.record_packet(
      choices_, {note.staging, packet.size, note.write_time + now() - start, in_.bounce_read()});
  if (CopyChooser::LinkState* evicted = transport_.chooser_.admit(choices_))
    transport_.each_link([&](Link& link) {
      if (&link.choices_ != evicted) return;
      link.advise();
      if (std::exchange(link.has_seen_bounce_, false)) depopulate_bounce(link.in_.bounce());
    });
  advise();
}

// The writer reads the advice's cache line for each packet, so the advice is stored only when it
// changes.
void Link::advise() noexcept {
  if (std::exchange(advice_, choices_.advice()) != choices_.advice()) in_.advise(advice_);
}

bool Link::is_reached_directly() const {
  return state == State::ready && is_receiving &&
         in_.segment()->can_single_copy.load(std::memory_order_relaxed) != 0;
}

bool Link::can_be_written() const { return guards_.has_free() && is_reached_directly(); }

CopyPlan Link::plan_copy(size_t size, CopyCase of, RemoteBuffer source) noexcept {
  const bool is_read = of.transfer == Transfer::rma_read;
  if (is_read && !can_be_written()) return {CopyMethod::pipelined, of, {}, {}};
  if (transport_.context_.settings.single_copy == SingleCopy::on)
    return {CopyMethod::direct, of, {}, {}};
  const bool can_split = !is_read && can_be_written();
  of.is_repeat = (source.key & kRepeatKey) != 0;
  return transport_.chooser_.plan(size, of, can_split ? kCopyMethods : kCopyMethods - 1);
}

void Link::copy_finished(const CopyPlan& plan, size_t size) noexcept {
  transport_.chooser_.record_transfer(choices_, plan, size);
}

// The peer decides whether it may read, so an address is all that a reader needs. Only a key
// that holds a guard has a handle.
RemoteKey Link::make_rkey(LocalBuffer buffer, Access access) noexcept {
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  if (access == Access::read)
    return {
        {address, uint64_t{out_.segment()->read_epoch.load(std::memory_order_relaxed)} << 1 |
                      (transport_.repeats_.is_repeat(buffer.data, buffer.size) ? kRepeatKey : 0)}};
  const uint64_t key = can_be_written() ? guards_.open(*out_.segment()) : 0;
  return key != 0 ? RemoteKey{{address, key}, &guards_} : RemoteKey{};
}

// We change `read_epoch` and then load `is_reading`, and the reader does the reverse, so one sees
// the other. The new epoch also ends the peer's other read keys, whose transfers then go through
// the ring.
LetGo Link::let_go(const RemoteKey& rkey, const void* /*request*/) noexcept {
  if (!rkey) return LetGo::done;
  RingSegment& segment = *out_.segment();
  if (rkey.handle != nullptr) {
    guards_.revoke(segment, rkey.buffer.key);
    return is_halted() ? LetGo::done : LetGo::later;
  }
  if (rkey.buffer.key >> 1 == segment.read_epoch.load()) ++segment.read_epoch;
  return segment.is_reading.load() == 0 ? LetGo::done : LetGo::never;
}

bool Link::recall(const RemoteKey& rkey) noexcept {
  return WriteGuards::recall(*out_.segment(), rkey.buffer.key);
}

bool Link::was_written(const RemoteKey& rkey) const noexcept {
  return WriteGuards::was_written(*out_.segment(), rkey.buffer.key);
}

void Link::release_rkey(const RemoteKey& rkey) noexcept {
  if (rkey.handle != nullptr) guards_.release(*out_.segment(), rkey.buffer.key);
}

template <class Copy>
bool Link::while_copying(Copy copy) const noexcept {
  transport_.doorbell_->is_copying.store(1, std::memory_order_relaxed);
  const bool copied = copy();
  transport_.doorbell_->is_copying.store(0, std::memory_order_relaxed);
  return copied;
}

Direct Link::read(LocalBuffer to, RemoteBuffer from, void* /*request*/) noexcept {
  if (!memory_.allowed()) return Direct::refused;
  RingSegment& segment = *in_.segment();
  const auto is_current = [&] { return segment.read_epoch.load() == from.key >> 1; };
  segment.is_reading.store(1);
  const bool has_read =
      is_current() && while_copying([&] { return memory_.read(to.data, from.address, to.size); });
  // Release, so that the peer's next write to the buffer follows our read.
  segment.is_reading.store(0, std::memory_order_release);
  // A peer that has dropped the link has given its buffers back to its application.
  const bool copied =
      has_read && is_current() &&
      (out_.segment() == nullptr || out_.segment()->attention.load() != RingSegment::kReaderGone);
  return account(copied, to.size);
}

Direct Link::write(LocalBuffer from, RemoteBuffer to, void* /*request*/) noexcept {
  if (!memory_.allowed()) return Direct::refused;
  WriteGuard& guard = WriteGuards::guard_of(*in_.segment(), to.key);
  const auto copy = [&] { return memory_.write(guard, to.key, from.data, to.address, from.size); };
  return account(while_copying(copy), from.size);
}

Direct Link::account(bool copied, size_t size) noexcept {
  if (copied) {
    stats_.shm_single_copy_bytes += size;
    return Direct::finished;
  }
  note_refusal();
  return Direct::refused;
}

void Link::note_refusal() noexcept {
  if (memory_.allowed() || !std::exchange(caps.direct_read, false)) return;
  if (out_.segment() != nullptr) out_.segment()->can_single_copy.store(0);
  log::info([&] { return "peer " + remote.text() + ": " + reason(); });
}

std::string Link::reason() const {
  const std::string met = route_ == Route::directory ? "same node and meeting directory"
                                                     : "same node and network namespace";
  if (!is_receiving) return met + "; the peer has not answered yet";
  if (memory_.allowed()) return met + "; a trial read of the peer's memory succeeded";
  return met + "; no single copy: " + memory_.refusal();
}

PathReport Link::describe() const {
  const fi_keel_path path = !is_receiving       ? FI_KEEL_PATH_PENDING
                            : memory_.allowed() ? FI_KEEL_PATH_SINGLE_COPY
                                                : FI_KEEL_PATH_SHARED_MEMORY;
  return {path, static_cast<fi_keel_staging>(choices_.staging()), reason()};
}

}  // namespace keel::shm

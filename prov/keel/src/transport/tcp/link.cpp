// A link's beginning, its keys, its health and its end.
#include "base/log.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

// Up to here, a copy at the receiver costs less than a round trip.
constexpr uint32_t kEagerLimit = 128 << 10;
// A message in several pieces is copied in either case.
constexpr uint32_t kScatteredLimit = 512 << 10;
// The size of an inject, for which even a small socket buffer has room once a third of it is free.
constexpr uint32_t kPromptLimit = 4096;
// A nudge costs both sides a segment or a connection, and Ethernet takes its time.
constexpr Nanos kNudgePatience = 200 * kMicrosecond;
// If more than this has reached the peer since the last call of `nudge`, the bytes are flowing.
constexpr uint64_t kFlowingBytes = 64 << 10;
constexpr Nanos kLivenessInterval = 350 * kMillisecond;
constexpr const char* kSilentHost = "the peer's host has stopped answering on the TCP connection";

}  // namespace

Link::Link(Transport& transport, const Address& peer)
    : keel::Link(peer, transport.stats().tcp_eager_bytes, transport.stats().tcp_pipelined_bytes),
      transport_(transport) {
  caps.packet_limit = kPacketLimit;
  caps.eager_limit =
      static_cast<uint32_t>(transport.context.settings.eager_limit.value_or(kEagerLimit));
  caps.scattered_limit = transport.context.settings.eager_limit ? 0 : kScatteredLimit;
  caps.prompt_limit = kPromptLimit;
  caps.nudge_patience = kNudgePatience;
  caps.direct_read = caps.can_break = true;
  direct = this;
}

Link::~Link() {
  while (!grants_.empty()) release_rkey({{}, &grants_.front()});
  for (List<Bulk>* own : {&sends_, &unasked_reads_, &reads_, &unsealed_reads_})
    own->clear_and_dispose(std::default_delete<Bulk>());
}

void Link::establish(std::unique_ptr<Socket> socket, const Address& peer) noexcept {
  socket_ = std::move(socket);
  socket_->handler = this;
  socket_->drop_patience();
  // A service keeps the IP address by which the application knows it.
  if (remote.id == 0) {
    remote.id = peer.id;
    remote.flags = peer.flags;
  }
  in_timed_.unlink();
  reached_at = listening_ip();
  caps.may_gain_by_streams = !transport_.routes_.is_own(reached_at);
  state = State::ready;
  is_receiving = true;
  transport_.stats().peers_connected += rail == 0 ? 1 : 0;
  transport_.context.owner.identified(*this);
  transport_.context.owner.link_ready(*this);
  if (rail == 0 && state == State::ready)
    log::info([&] { return "peer " + remote.text() + ": TCP: " + describe().reason; });
  // This comes last, since `peer` may belong to the connector.
  connector.reset();
}

PathReport Link::describe() const {
  const std::string route = "from " + socket_->own_ip().text() + " to " + socket_->peer_ip().text();
  return {FI_KEEL_PATH_TCP, FI_KEEL_STAGING_RING, why_chosen + "; " + route, route};
}

unsigned Link::on_ready(uint32_t events) noexcept {
  unsigned work = 0;
  if ((events & EPOLLOUT) != 0 && socket_->watches_output()) {
    await_room(false);
    // Counts as work, so that a thread about to sleep first sends what waited for room.
    ++work;
    push_soon();
  }
  if ((events & ~EPOLLOUT) != 0 || has_undelivered_) work += receive();
  // A held answer waits for the next poll, which visits this link with no events.
  const bool is_due = in_due_.is_linked() && (!holds_answer_ || events == 0);
  return state == State::ready && is_due ? work + transmit() : work;
}

RemoteKey Link::make_rkey(LocalBuffer buffer, Access access) noexcept {
  try {
    transport_.grants_.reserve();
    auto* grant = new Grant{*this, {buffer.data, buffer.size}, access};
    grant->key = transport_.grants_.add(*grant);
    grants_.push_back(*grant);
    write_grant_count_ += access == Access::write ? 1 : 0;
    return {{kFirstAddress, static_cast<uint64_t>(grant->key)}, grant};
  } catch (const std::bad_alloc&) {
    return {};
  }
}

void Link::release_rkey(const RemoteKey& rkey) noexcept {
  auto* grant = static_cast<Grant*>(rkey.handle);
  if (state == State::ready &&
      (std::ranges::any_of(grant->answers, &Bulk::is_moving) || grant == sink_grant_))
    reject("word that a transfer is over, in the middle of it");
  write_grant_count_ -= grant->access == Access::write ? 1 : 0;
  transport_.grants_.remove(grant->key);
  delete grant;
}

// Moves `whole` to memory of our own, along with each of `parts` that is set. Returns false if
// there is no memory.
bool Link::substitute(Substitute& memory, std::span<std::byte>& whole,
                      std::initializer_list<std::span<std::byte>*> parts, Access access) noexcept {
  if (memory) return true;
  memory.reset(new (std::nothrow) std::byte[whole.size()]);
  if (!memory) return false;
  if (access == Access::read) std::ranges::copy(whole, memory.get());
  for (std::span<std::byte>* part : parts)
    if (part != nullptr && !part->empty())
      *part = {&memory[part->data() - whole.data()], part->size()};
  whole = {memory.get(), whole.size()};
  return true;
}

// The stream must carry the bytes that were announced, so the transfer goes on with a substitute
// buffer.
LetGo Link::let_go(const RemoteKey& rkey, const void* request) noexcept {
  const auto chunk_of = [&](const Bulk& bulk) {
    return is_mid_chunk_ && &sends_.front() == &bulk                               ? &chunk_
           : sink_grant_ == nullptr && !reads_.empty() && &reads_.front() == &bulk ? &sink_
                                                                                   : nullptr;
  };
  if (auto* grant = static_cast<Grant*>(rkey.handle)) {
    auto& [one, other] = grant->answers;
    // Lent pages are in the kernel's hands, and cannot be replaced.
    if ((one.is_lent && one.is_moving()) || (other.is_lent && other.is_moving()) ||
        !substitute(grant->substitute, grant->bytes,
                    {&one.left, &other.left, grant == sink_grant_ ? &sink_ : chunk_of(one),
                     chunk_of(other)},
                    grant->access))
      return LetGo::never;
  }
  for (List<Bulk>* own : {&sends_, &unasked_reads_, &reads_}) {
    for (Bulk& bulk : *own) {
      if (request == nullptr || bulk.request != request) continue;
      std::span<std::byte>* chunk = chunk_of(bulk);
      const size_t moving = chunk != nullptr ? chunk->size() : 0;
      std::span rest(bulk.left.data() - moving, moving + bulk.left.size());
      if (!substitute(bulk.substitute, rest, {&bulk.left, chunk},
                      own == &sends_ ? Access::read : Access::write))
        return LetGo::never;
    }
  }
  return LetGo::done;
}

void Link::finish(Bulk& bulk) noexcept {
  void* request = bulk.request;
  if (request == nullptr) return bulk.hook.unlink();
  delete &bulk;
  transport_.context.owner.direct_finished(*this, request);
}

// A peer that connected to us may have done so from an address at which it does not listen.
Ip Link::listening_ip() const noexcept {
  const Ip connected = socket_->peer_ip();
  try {
    const std::vector<Ip> ips = transport_.routes_.towards(remote);
    return ips.empty() || std::ranges::find(ips, connected) != ips.end() ? connected : ips.front();
  } catch (const std::exception&) {
    return connected;
  }
}

bool Link::nudge() noexcept {
  if (state == State::connecting) {
    const std::optional<Ip> ip = connector ? connector->awaited_ip() : std::nullopt;
    return ip && transport_.nudger.nudge(*ip, remote.port, false);
  }
  if (state != State::ready) return false;
  ask_kernel_what_arrived();
  if (arrived_ - std::exchange(arrived_at_nudge_, arrived_) > kFlowingBytes) return false;
  const Nanos time = transport_.context.clock.coarse_now();
  return transport_.nudger.nudge(reached_at, remote.port,
                                 time - std::exchange(nudged_at_, time) < Nudger::kIdleTime);
}

// The kernel would go on trying at ever longer intervals, and on this one path alone.
void Link::check_liveness(Nanos time, bool /*awaited*/) noexcept {
  if (has_dropped_buffers_ && (is_mid_chunk_ || write_count_ != 0) && confirm_arrival()) {
    fate = Fate::closed;
    return abort({FI_ESHUTDOWN, "the process is exiting"});
  }
  if (state != State::ready || time < next_liveness_check_) return;
  next_liveness_check_ = time + kLivenessInterval;
  if (!socket_->is_silent()) return;
  silent_for = kSilenceLimit;
  cut({FI_EHOSTUNREACH, kSilentHost});
}

void Link::reject(const char* what) noexcept {
  abort(Error::formatted(FI_EIO, "the peer sent %s", what));
}

void Link::broke(int error) noexcept {
  if (error == EFAULT) return abort({FI_EFAULT, "a buffer of a TCP transfer is not mapped"});
  // The kernel holds back ICMP errors on an open connection until its own timers run out, so they
  // too mean silence.
  const bool is_silence = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
  fate = Fate::cut_off;
  abort(failure          ? failure
        : is_silence     ? Error(FI_EHOSTUNREACH, kSilentHost)
        : error == EPIPE ? Error(FI_ECONNRESET, "the TCP connection was closed with no goodbye")
        : error == ECONNRESET || error == ECONNABORTED
            ? Error(FI_ECONNRESET, "the TCP connection was reset")
            : Error(FI_ECONNRESET, system_error("go on with the TCP connection", error).what()));
}

// The peer counts what our kernel has acknowledged as delivered, and may have closed since. So
// those bytes are still read, up to the end of the stream that the shutdown causes.
void Link::cut(Error cause) noexcept {
  if (state == State::connecting) {
    fate = Fate::cut_off;
    return abort(std::move(cause));
  }
  if (state == State::closing || failure) return;
  failure = std::move(cause);
  send_error_ = ECONNABORTED;
  socket_->reset_on_close();
  socket_->shut_down();
  transport_.hurry();
}

// A host that has restarted, or taken the address over, answers any frame with a reset.
bool Link::probe() noexcept {
  owes_ack_ = true;
  push_soon();
  return true;
}

void Link::abort(Error cause) noexcept {
  is_aborted = true;
  if (state == State::closing) return;
  if (socket_) {
    ask_kernel_what_arrived();
    await_room(false);
    transport_.splicer_.forget(*socket_);
  }
  state = State::closing;
  failure = std::move(cause);
  socket_.reset();
  transport_.close(*this);
}

}  // namespace keel::tcp

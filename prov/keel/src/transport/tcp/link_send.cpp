// Packets go to the kernel within their call. Bulk data follows in chunks, as the socket has room.
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

// Packets can pass a large transfer between two of its chunks.
constexpr size_t kChunkSize = 1 << 20;
// From this size, lending saves more than the round trip for its seal costs.
constexpr size_t kSmallestLent = 896 << 10;
// From this size, a second piece in the system call costs less than a copy.
constexpr size_t kSmallestUncopied = 2 << 10;
// More than the kernel charges a send buffer for a segment, beyond its bytes.
constexpr size_t kSegmentOverhead = 1 << 10;
// So many packets with no poll between them are a burst.
constexpr uint8_t kBurstLength = 4;
// A send within this time of an answer could have shared its segment. It is a few times what a
// segment costs.
constexpr Nanos kPromptSend = 20 * kMicrosecond;

}  // namespace

// A small packet counts as sent once it is committed, and its sender may never poll again. So it is
// accepted only if the kernel will take it.
bool Link::has_kernel_room(size_t size) noexcept {
  const size_t cost = 2 * size + kSegmentOverhead;
  if (allowance_ >= cost) return true;
  const Socket::SendBuffer buffer = socket_->send_buffer();
  allowance_ = buffer.free - std::min<size_t>(buffer.free, staged_ - pushed_);
  // With a third free, epoll would report room at once, so there is nothing to wait for.
  if (allowance_ >= cost || buffer.free >= buffer.size / 3) return true;
  await_room(true);
  return false;
}

void Link::await_room(bool awaits) noexcept {
  if (socket_->watches_output() == awaits) return;
  socket_->watch_output(awaits);
  awaits ? ++transport_.blocked_count_ : --transport_.blocked_count_;
}

std::byte* Link::reserve(size_t size) noexcept {
  if (state != State::ready || send_error_ != 0) return nullptr;
  size += sizeof(Frame);
  // A packet must not pass a write.
  const bool may_go = !is_mid_chunk_ && write_count_ == 0 && !socket_->watches_output() &&
                      (!out_ || out_->room() >= size || push()) && has_kernel_room(size);
  does_packet_wait_ = !may_go;
  return may_go && transport_.buffers_.fill(out_) ? out_->back() + sizeof(Frame) : nullptr;
}

void Link::stage(Frame frame, Urgency urgency) noexcept {
  frame.flags |= (urgency == Urgency::confirm ? kWantsAckFrame : 0) |
                 (burst_ >= kBurstLength ? kWantsQuickAck : 0);
  std::memcpy(out_->back(), &frame, sizeof frame);
  out_->end += sizeof frame;
  staged_ += sizeof frame + frame.size;
  allowance_ -= std::min(allowance_, 2 * (sizeof frame + frame.size) + kSegmentOverhead);
  if (urgency != Urgency::confirm) return;
  awaited_ = staged_;
  move_to(transport_.timed_, *this);
}

// A segment costs several times as much as a system call, so the packets of a burst share segments,
// by Nagle's algorithm. Our next poll flushes the last segment. If no poll comes, the peer's
// acknowledgement flushes it, so nothing depends on the application. For that reason Urgency::more
// holds nothing back: the send that follows may be for another peer.
void Link::commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept {
  const bool holds = urgency == Urgency::unhurried && may_hold_answer();
  const bool goes_now = !is_corked_ && !holds;
  if (goes_now && urgency != Urgency::unhurried) note_send();
  const bool begins_burst = goes_now && count_in_burst();
  stage({FrameType::packet, 0, 0, static_cast<uint32_t>(size), {header}}, urgency);
  out_->end += size;
  if (!goes_now || !push()) push_soon();
  holds_answer_ = holds;
  if (holds) {
    ++transport_.stats().tcp_held_answers;
    transport_.context.owner.holds_back(*this);
  }
  if (begins_burst) begin_burst();
}

// Returns whether this packet is the one with which a burst begins.
bool Link::count_in_burst() noexcept {
  if (std::exchange(poll_of_burst_, transport_.polls_) != transport_.polls_) end_burst();
  return burst_ < kBurstLength && ++burst_ == kBurstLength;
}

// Comes after the packet that begins the burst has gone, since Nagle's algorithm must not hold that
// packet: it asks for a quick acknowledgement.
void Link::begin_burst() noexcept {
  push_soon();
  if (state == State::ready) socket_->hold_small_segments(true);
}

// If no send or poll follows, only the thread of asynchronous progress can send a held answer.
bool Link::may_hold_answer() noexcept {
  answered_at_ = transport_.context.clock.now();
  poll_of_answer_ = transport_.polls_;
  return sends_after_answers_ && transport_.context.settings.async_progress &&
         !in_due_.is_linked() && !has_unpushed();
}

void Link::note_send() noexcept {
  if (answered_at_ == 0) return;
  sends_after_answers_ = poll_of_answer_ == transport_.polls_ &&
                         transport_.context.clock.now() - answered_at_ < kPromptSend;
  answered_at_ = 0;
  holds_answer_ = false;
}

void Link::end_burst() noexcept {
  if (std::exchange(burst_, 0) == kBurstLength) socket_->hold_small_segments(false);
}

// The kernel copies from the caller's buffer. We copy only what it does not take.
bool Link::offer(const PacketHeader& header, const IoList& message, Range part,
                 Urgency urgency) noexcept {
  if (part.size() < kSmallestUncopied) return false;
  std::byte* whole = nullptr;
  message.visit(part.start, part.size(), [&](std::byte* piece, size_t /*done*/, size_t size) {
    if (size == part.size()) whole = piece;
  });
  if (whole == nullptr || reserve(part.size()) == nullptr) return false;
  note_send();
  const bool begins_burst = part.size() < kPacketLimit / 2 && count_in_burst();
  stage({FrameType::packet, 0, 0, static_cast<uint32_t>(part.size()), {header}}, urgency);
  chunk_ = {whole, part.size()};
  if (!push() && !chunk_.empty()) {
    transport_.buffers_.fill(out_);
    std::memcpy(out_->back(), chunk_.data(), chunk_.size());
    out_->end += std::exchange(chunk_, {}).size();
  }
  if (begins_burst) begin_burst();
  return true;
}

// Returns false if the send failed.
bool Link::note_sent(Moved moved, size_t from_buffer) noexcept {
  out_->begin += from_buffer;
  chunk_ = chunk_.subspan(moved.bytes - from_buffer);
  pushed_ += moved.bytes;
  if (is_mid_chunk_) bulk_pushed_ += moved.bytes - from_buffer;
  transport_.stats().tcp_sent_bytes += moved.bytes;
  if (moved.error != 0) stop_sending(moved.error);
  return moved.error == 0;
}

bool Link::push_buffered(std::span<std::byte> and_then) noexcept {
  if (out_->size() == 0 && and_then.empty()) return true;
  iovec pieces[] = {{out_->front(), out_->size()}, {and_then.data(), and_then.size()}};
  const size_t first = out_->size() != 0 ? 0 : 1;
  const Moved moved = socket_->send({pieces + first, pieces + (and_then.empty() ? 1 : 2)});
  return note_sent(moved, std::min(moved.bytes, out_->size()));
}

// Returns whether the kernel now has all that was staged.
bool Link::push() noexcept {
  if (is_chunk_lent_ && !chunk_.empty()) {
    if (!push_buffered({})) return false;
    const std::optional<Moved> lent =
        out_->size() == 0 ? transport_.splicer_.send(*socket_, chunk_) : Moved();
    is_chunk_lent_ = lent.has_value();
    transport_.stats().tcp_spliced_bytes += lent ? lent->bytes : 0;
    if (lent && !note_sent(*lent, 0)) return false;
  }
  if (!is_chunk_lent_ && has_unpushed() && !push_buffered(chunk_)) return false;
  if (has_unpushed()) {
    await_room(true);
    return false;
  }
  is_chunk_lent_ = false;
  transport_.buffers_.take_if_empty(out_);
  return true;
}

// The connection has ended, and `receive` will find that end behind what the peer has sent.
void Link::stop_sending(int error) noexcept {
  send_error_ = error;
  out_->begin = out_->end;
  chunk_ = {};
  is_chunk_lent_ = false;
  if (error == EFAULT || error == ENOMEM || error == ENOBUFS) broke(error);
}

void Link::push_soon() noexcept {
  holds_answer_ = false;
  if (state == State::ready && !in_due_.is_linked()) transport_.due_.push_back(*this);
}

// Stages the control frames that are owed. Returns false if some are left.
bool Link::stage_control() noexcept {
  while (owes_ack_ || owed_receipts_ != 0 || owed_seals_ != 0 || !unasked_reads_.empty()) {
    if (is_mid_chunk_ || !transport_.buffers_.fill(out_) || out_->room() < sizeof(Frame))
      return false;
    if (std::exchange(owes_ack_, false)) {
      stage(Frame::of(FrameType::ack, {0, 0, received_}));
    } else if (owed_receipts_ != 0) {
      stage(Frame::of(FrameType::receipt, {0, 0, std::exchange(owed_receipts_, 0)}));
    } else if (owed_seals_ != 0) {
      stage(Frame::of(FrameType::seal, {0, 0, std::exchange(owed_seals_, 0)}));
    } else {
      Bulk& bulk = unasked_reads_.front();
      stage(Frame::of(FrameType::read, {bulk.remote.key, bulk.remote.address, bulk.left.size()}));
      move_to(reads_, bulk);
    }
  }
  return true;
}

// Returns the chunk's size, or 0 if there is no room.
size_t Link::stage_chunk() noexcept {
  if (!transport_.buffers_.fill(out_) || out_->room() < sizeof(Frame)) return 0;
  Bulk& bulk = sends_.front();
  const size_t size = std::min(bulk.left.size(), kChunkSize);
  Frame frame = Frame::of(bulk.request != nullptr ? FrameType::write_data : FrameType::read_data,
                          {bulk.remote.key, bulk.remote.address, size}, size);
  is_chunk_lent_ =
      bulk.may_be_lent && (size >= kSmallestLent || bulk.is_lent) && transport_.splicer_.is_free();
  bulk.is_lent = bulk.is_lent || is_chunk_lent_;
  frame.flags = is_chunk_lent_ ? kLent : 0;
  stage(frame);
  chunk_ = bulk.left.first(size);
  bulk.left = bulk.left.subspan(size);
  bulk.remote = bulk.remote + size;
  is_mid_chunk_ = true;
  return size;
}

// Only a poll calls this, since it reports finished writes.
unsigned Link::transmit() noexcept {
  if (!has_undelivered_) in_due_.unlink();
  if (std::exchange(holds_answer_, false)) sends_after_answers_ = false;
  end_burst();
  const uint64_t before = pushed_;
  while (state == State::ready && send_error_ == 0 && !socket_->watches_output()) {
    const bool has_bulk = !sends_.empty() && !has_said_goodbye_ && !has_dropped_buffers_;
    // A packet that found no room gets its turn before the next chunk, and so do other links.
    const bool yields = pushed_ - before >= kChunkSize || (!is_mid_chunk_ && write_count_ == 0 &&
                                                           std::exchange(does_packet_wait_, false));
    const bool is_staged =
        stage_control() && (!has_bulk || is_mid_chunk_ || (!yields && stage_chunk() != 0));
    if (!push() || (is_mid_chunk_ && has_dropped_buffers_)) break;
    if (std::exchange(is_mid_chunk_, false)) {
      if (!sends_.front().left.empty()) continue;
      write_count_ -= sends_.front().request != nullptr ? 1 : 0;
      sends_.front().is_lent ? move_to(lent_, sends_.front()) : finish(sends_.front());
      continue;
    }
    if (!is_staged) push_soon();
    break;
  }
  return pushed_ != before ? 1 : 0;
}

Direct Link::read(LocalBuffer to, RemoteBuffer from, void* request) noexcept {
  auto* bulk = new (std::nothrow) Bulk{{to.data, to.size}, from, request, {}};
  if (bulk == nullptr) return Direct::refused;
  unasked_reads_.push_back(*bulk);
  transport_.stats().tcp_direct_bytes += to.size;
  if (state == State::ready && send_error_ == 0 &&
      (is_corked_ || socket_->watches_output() || !stage_control() || !push()))
    push_soon();
  return Direct::started;
}

Direct Link::write(LocalBuffer from, RemoteBuffer to, void* request) noexcept {
  auto* bulk = new (std::nothrow) Bulk{{from.data, from.size}, to, request, {}};
  if (bulk == nullptr) return Direct::refused;
  sends_.push_back(*bulk);
  ++write_count_;
  transport_.stats().tcp_direct_bytes += from.size;
  push_soon();
  return Direct::started;
}

void Link::ask_kernel_what_arrived() noexcept {
  arrived_ = std::max(arrived_, pushed_ - std::min<uint64_t>(pushed_, socket_->unacknowledged()));
}

// A socket that is closed with unread bytes drops what it has yet to send.
bool Link::confirm_arrival() noexcept {
  if (state != State::ready || send_error_ != 0) return true;
  if (arrived_ != staged_) ask_kernel_what_arrived();
  return arrived_ == staged_;
}

// Other bytes in a chunk's place would reach the peer as payload, so the stream ends with what the
// kernel has. No packet waits behind the chunk, and `check_liveness` closes the link once the
// kernel's bytes have arrived.
void Link::drop_buffers() noexcept {
  if (state != State::ready || std::exchange(has_dropped_buffers_, true) || !is_mid_chunk_) return;
  staged_ -= std::exchange(chunk_, {}).size();
  is_chunk_lent_ = false;
}

bool Link::say_goodbye() noexcept {
  if (connector) connector->say_goodbye();
  if (state != State::ready || send_error_ != 0 || has_said_goodbye_) return true;
  if (reserve(0) == nullptr) return false;
  stage(Frame::of(FrameType::goodbye, {}));
  push();
  return has_said_goodbye_ = true;
}

}  // namespace keel::tcp

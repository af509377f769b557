// Frames are read into a buffer, many at a time. A chunk goes straight to where it belongs.
#include "base/threads.h"
#include "memory/mapping_check.h"
#include "memory/mappings.h"
#include "transport/tcp/transport.h"

namespace keel::tcp {
namespace {

// After so many reads, other links get their turn.
constexpr unsigned kReadsPerTurn = 4;
constexpr size_t kLongestRun = 32;
// While a chunk may come, a read goes only this far past the present frame, so that little of the
// chunk is copied twice.
constexpr size_t kCautiousRead = 1 << 10;

// Returns false if the region has been unmapped in the middle of a peer's write, where the kernel's
// copy would fail too.
bool place(std::span<std::byte> to, const std::byte* from) {
  if (is_background_thread())
    return memory::MappingCheck::copy_in({to.data(), to.size()}, 0, from, to.size());
  if (!memory::is_mapped(Range::of(to.data(), to.size()))) return false;
  std::memcpy(to.data(), from, to.size());
  return true;
}

}  // namespace

size_t Link::bytes_to_ask_for() const noexcept {
  if ((reads_.empty() && write_grant_count_ == 0) || has_dropped_buffers_) return in_->room();
  size_t missing = 0;
  if (Frame frame; in_->size() >= sizeof frame) {
    std::memcpy(&frame, in_->front(), sizeof frame);
    missing = sizeof frame + frame.size - in_->size();
  }
  return std::min(in_->room(), missing + kCautiousRead);
}

unsigned Link::receive() noexcept {
  is_corked_ = true;
  unsigned work = std::exchange(has_undelivered_, false) && in_ ? parse() : 0;
  for (unsigned reads = 0; reads < kReadsPerTurn && state == State::ready && !has_undelivered_;
       ++reads) {
    if (!transport_.buffers_.fill(in_)) {
      transport_.context.owner.note_shortage(Error(FI_ENOMEM));
      has_undelivered_ = true;
      break;
    }
    const size_t sink_size = has_dropped_buffers_ ? 0 : sink_.size();
    iovec pieces[] = {{sink_.data(), sink_size}, {in_->back(), bytes_to_ask_for()}};
    const Moved moved = socket_->receive(std::span(pieces).subspan(sink_size == 0 ? 1 : 0));
    if (moved.error != 0) broke(send_error_ != 0 ? send_error_ : moved.error);
    if (moved.bytes == 0) break;
    received_ += moved.bytes;
    transport_.stats().tcp_received_bytes += moved.bytes;
    const size_t to_sink = std::min(moved.bytes, sink_size);
    in_->end += moved.bytes - to_sink;
    if (to_sink != 0) fill_sink(to_sink);
    work += 1 + parse();
    if (moved.bytes < pieces[0].iov_len + pieces[1].iov_len) break;
  }
  is_corked_ = false;
  if (std::exchange(owes_quick_ack_, false) && state == State::ready) socket_->acknowledge_now();
  transport_.buffers_.take_if_empty(in_);
  if (has_undelivered_) push_soon();
  return work;
}

void Link::heed(uint8_t frame_flags) noexcept {
  if ((frame_flags & kWantsQuickAck) != 0) owes_quick_ack_ = true;
  if ((frame_flags & kWantsAckFrame) == 0) return;
  owes_ack_ = true;
  push_soon();
}

// Delivers the whole packets at the front of the buffer, which must have at least one. Returns how
// many were taken.
unsigned Link::deliver_run() noexcept {
  Packet run[kLongestRun];
  uint8_t flags[kLongestRun];
  size_t count = 0;
  const std::byte* next = in_->front();
  for (Frame frame; count != kLongestRun && in_->back() - next >= ssize_t{sizeof frame}; ++count) {
    std::memcpy(&frame, next, sizeof frame);
    next += sizeof frame;
    if (frame.type != FrameType::packet || frame.size > kPacketLimit ||
        in_->back() - next < frame.size)
      break;
    run[count] = {frame.header, next, frame.size};
    flags[count] = frame.flags;
    next += frame.size;
  }
  const size_t taken = transport_.context.owner.deliver(*this, {run, count});
  for (size_t index = 0; index != taken; ++index) {
    in_->begin += sizeof(Frame) + run[index].size;
    heed(flags[index]);
  }
  has_undelivered_ = taken != count;
  return static_cast<unsigned>(taken);
}

// Leaves less than one frame in the buffer, and room for the rest of it.
unsigned Link::parse() noexcept {
  unsigned frames = 0;
  Buffer& in = *in_;
  while (state == State::ready && in.size() != 0) {
    if (!sink_.empty()) {
      const size_t size = std::min(in.size(), sink_.size());
      if (!has_dropped_buffers_ && !place(sink_.first(size), in.front())) {
        broke(EFAULT);
        break;
      }
      in.begin += size;
      fill_sink(size);
      continue;
    }
    Frame frame;
    if (in.size() < sizeof frame) break;
    std::memcpy(&frame, in.front(), sizeof frame);
    if (frame.type != FrameType::packet) {
      in.begin += sizeof frame;
      on_frame(frame);
      heed(frame.flags);
      ++frames;
    } else if (frame.size > kPacketLimit) {
      reject("a packet that is too large");
    } else if (in.size() < sizeof frame + frame.size) {
      break;
    } else {
      frames += deliver_run();
      if (has_undelivered_) return frames;
    }
  }
  if (in.size() == 0 || in.begin > Buffer::kCapacity / 2) {
    std::memmove(in.bytes, in.front(), in.size());
    in.end -= std::exchange(in.begin, 0);
  }
  return frames;
}

// Null, and the link aborted, unless the span lies within a key of this peer's.
Link::Grant* Link::admit(const Span& span, Access access, std::span<std::byte>& bytes) noexcept {
  Grant* grant = transport_.grants_.find(Key{span.key});
  const uint64_t offset = span.address - kFirstAddress;
  if (grant == nullptr || &grant->link != this || grant->access != access || span.size == 0 ||
      offset > grant->bytes.size() || span.size > grant->bytes.size() - offset ||
      std::ranges::all_of(grant->answers, &Bulk::is_moving)) {
    reject("a transfer that no key allows");
    return nullptr;
  }
  bytes = grant->bytes.subspan(offset, span.size);
  return grant;
}

void Link::on_frame(const Frame& frame) noexcept {
  const bool is_chunk = frame.type == FrameType::read_data || frame.type == FrameType::write_data;
  if (frame.size != (is_chunk ? frame.span.size : 0)) return reject("a frame of the wrong size");
  switch (frame.type) {
    case FrameType::read:
      if (std::span<std::byte> bytes; Grant* grant = admit(frame.span, Access::read, bytes)) {
        Bulk& answer = *std::ranges::find_if_not(grant->answers, &Bulk::is_moving);
        answer.left = bytes;
        answer.is_lent = false;
        sends_.push_back(answer);
        push_soon();
      }
      return;
    case FrameType::read_data:
      if (reads_.empty() || frame.size == 0 || frame.size > reads_.front().left.size())
        return reject("data that was not asked for");
      sink_ = reads_.front().left.first(frame.size);
      reads_.front().left = reads_.front().left.subspan(frame.size);
      reads_.front().is_lent |= (frame.flags & kLent) != 0;
      return;
    case FrameType::write_data:
      sink_grant_ = admit(frame.span, Access::write, sink_);
      return;
    case FrameType::ack:
      if (frame.span.size > pushed_) return reject("an acknowledgement of more than was sent");
      arrived_ = std::max(arrived_, frame.span.size);
      return;
    case FrameType::receipt:
      return on_receipt(frame.span.size);
    case FrameType::seal:
      return on_seal(frame.span.size);
    case FrameType::goodbye:
      fate = Fate::closed;
      return abort(peer_has_closed());
    default:
      return reject("a frame of an unknown type");
  }
}

// Releasing a key before its receipt aborts the link, so each lent buffer has been valid until now.
void Link::on_receipt(uint64_t count) noexcept {
  if (has_dropped_buffers_) return;
  for (; count != 0; --count, ++owed_seals_) {
    if (lent_.empty()) return reject("a receipt for nothing that was lent");
    finish(lent_.front());
  }
  push_soon();
}

void Link::on_seal(uint64_t count) noexcept {
  for (; count != 0 && state == State::ready; --count) {
    if (unsealed_reads_.empty()) return reject("a seal for nothing that has arrived");
    finish(unsealed_reads_.front());
  }
}

void Link::fill_sink(size_t size) noexcept {
  sink_ = sink_.subspan(size);
  if (!sink_.empty() || std::exchange(sink_grant_, nullptr) != nullptr ||
      !reads_.front().left.empty())
    return;
  if (!reads_.front().is_lent) return finish(reads_.front());
  move_to(unsealed_reads_, reads_.front());
  ++owed_receipts_;
  push_soon();
}

}  // namespace keel::tcp

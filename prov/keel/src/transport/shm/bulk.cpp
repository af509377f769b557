#include "transport/shm/bulk.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace keel::shm {
namespace {

void stream(std::byte* to, const std::byte* from, size_t size) {
  size_t done = 0;
#ifdef __x86_64__
  done = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; done + kLine <= size; done += kLine) {
    const auto* in = reinterpret_cast<const __m128i*>(from + done);
    auto* out = reinterpret_cast<__m128i*>(to + done);
    const __m128i line[] = {_mm_loadu_si128(in), _mm_loadu_si128(in + 1), _mm_loadu_si128(in + 2),
                            _mm_loadu_si128(in + 3)};
    _mm_stream_si128(out, line[0]);
    _mm_stream_si128(out + 1, line[1]);
    _mm_stream_si128(out + 2, line[2]);
    _mm_stream_si128(out + 3, line[3]);
  }
  // The release store that publishes the packet does not order these stores.
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace

std::byte* BulkWriter::reserve(RingWriter& ring, uint32_t size, uint32_t& next_limit) {
  const auto in_ring = [&] {
    next_limit = 0;
    return size <= kPacketLimit ? ring.reserve(size) : nullptr;
  };
  note_ = {};
  started_ = 0;
  if (bounce_ == nullptr) return in_ring();

  const StagingTrials::Plan plan = trials_.plan(ring.advice().fastest);
  std::byte* payload = nullptr;
  if (plan.staging == Staging::ring) {
    payload = in_ring();
  } else if (ring.admits_to_bounce(size)) {
    const std::optional<uint32_t> offset = bounce_->place(ring, size);
    if (!offset) return in_ring();
    note_ = {plan.staging, *offset, 0};
    next_limit = kBouncePacketLimit;
    payload = bounce_->at(*offset);
  }
  if (plan.timed && payload != nullptr) started_ = now();
  return payload;
}

void BulkWriter::fill(std::byte* payload, const IoList& data, size_t offset, size_t size) const {
  if (note_.staging != Staging::streamed) return data.copy_out(offset, payload, size);
  data.visit(offset, size, [payload](const std::byte* piece, size_t done, size_t length) {
    stream(payload + done, piece, length);
  });
}

void BulkWriter::commit(RingWriter& ring, const PacketHeader& header, uint32_t size, Stats& stats) {
  if (started_ != 0) {
    // Without the fence, the time would leave out stores that still wait for their cache lines.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    note_.write_time = static_cast<uint32_t>(std::clamp<Nanos>(now() - started_, 1, kSecond));
  }
  ring.commit(header, size, note_);
  trials_.count(size, ring.advice().admits_trials);
  if (note_.staging != Staging::ring) stats.shm_lane_bytes += size;
  if (note_.staging == Staging::streamed) stats.shm_streamed_bytes += size;
}

}  // namespace keel::shm

// A pair of rings to one peer on this node.
#pragma once

#include "base/list.h"
#include "transport/shm/bootstrap.h"
#include "transport/shm/bulk.h"
#include "transport/shm/cma.h"
#include "transport/shm/offer.h"

namespace keel::shm {

class Transport;

class Link final : public keel::Link, public DirectIo {
 public:
  Link(Transport& transport, const Address& peer, const TransportContext& context);

  std::byte* reserve(size_t size) noexcept override {
    if (state != State::ready) [[unlikely]]
      return nullptr;
    if (attention() == RingSegment::kReaderGone) [[unlikely]] {
      peer_left();
      return nullptr;
    }
    const auto bytes = static_cast<uint32_t>(size);
    std::byte* payload =
        size < kSmallestBulk ? out_.reserve(bytes) : bulk_.reserve(out_, bytes, caps.stream_limit);
    if (payload == nullptr) [[unlikely]]
      blocked_ = true;
    return payload;
  }

  void fill(std::byte* payload, const IoList& data, size_t offset,
            size_t size) const noexcept override {
    size < kSmallestBulk ? data.copy_out(offset, payload, size)
                         : bulk_.fill(payload, data, offset, size);
  }

  void commit(const PacketHeader& header, size_t size, Urgency /*urgency*/) noexcept override {
    const auto bytes = static_cast<uint32_t>(size);
    size < kSmallestBulk ? out_.commit(header, bytes) : bulk_.commit(out_, header, bytes, stats_);
    heed(out_.segment()->attention);
  }

  bool offer(const PacketHeader& header, const IoList& message, Range part,
             Urgency /*urgency*/) noexcept override {
    return part.size() >= kSmallestOffer && try_offer(header, message, part);
  }

  bool put_small(const PacketHeader& header, const std::byte* payload, size_t size) noexcept {
    static_assert(kSmallPayload <= kSlotPayload);
    const std::atomic<uint32_t>& attention = out_.segment()->attention;
    if (state != State::ready ||
        attention.load(std::memory_order_relaxed) == RingSegment::kReaderGone ||
        !out_.put_small(header, payload, static_cast<uint32_t>(size)))
      return false;
    heed(attention);
    return true;
  }

  RemoteKey make_rkey(LocalBuffer buffer, Access access) noexcept override;
  void release_rkey(const RemoteKey& rkey) noexcept override;
  LetGo let_go(const RemoteKey& rkey, const void* request) noexcept override;
  bool recall(const RemoteKey& rkey) noexcept override;
  bool was_written(const RemoteKey& rkey) const noexcept override;
  Direct read(LocalBuffer to, RemoteBuffer from, void* request) noexcept override;
  Direct write(LocalBuffer from, RemoteBuffer to, void* request) noexcept override;
  CopyPlan plan_copy(size_t size, CopyCase of, RemoteBuffer source) noexcept override;
  void copy_finished(const CopyPlan& plan, size_t size) noexcept override;

  LinkActivity activity() const noexcept override;
  bool nudge() noexcept override;

  void check_liveness(Nanos time, bool awaited) noexcept override;
  Error shortage() const noexcept override;
  bool say_goodbye() noexcept override;
  void drop_buffers() noexcept override;
  void abort(Error cause) noexcept override;
  bool probe() noexcept override;
  bool is_halted() noexcept override;
  PathReport describe() const override;
  LinkHealth health() const override { return {FI_KEEL_PATH_SHARED_MEMORY}; }

 private:
  friend class Transport;
  enum class PollState : uint8_t { busy, quiet, asked, parked };

  uint32_t attention() const { return out_.segment()->attention.load(std::memory_order_relaxed); }
  // No fence separates a packet from this load, because one would halve the message rate. So the
  // writer can miss a request for attention that the reader has just made. To make up for that, the
  // reader looks at the ring again a tick after it asks, even if it sleeps.
  void heed(const std::atomic<uint32_t>& attention) noexcept {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (const uint32_t request = attention.load(std::memory_order_relaxed); request != 0)
        [[unlikely]]
      ring_doorbell(request);
  }
  bool is_to_self() const;
  // Our hello has gone, or the challenge before it awaits its answer.
  bool has_connected() const { return hello_sent_ || socket_; }
  // Whether the peer may read and write our memory.
  bool is_reached_directly() const;
  // Whether the peer may write our memory, and a write guard is free.
  bool can_be_written() const;
  void ring_doorbell(uint32_t request) noexcept;
  void wake_peer() noexcept;
  void peer_left() noexcept;
  void explain_departure() noexcept;
  void reject_packet() noexcept;
  // `try_offer`, `fetch` and `keep_fetched` are in offer.cpp.
  bool try_offer(const PacketHeader& header, const IoList& message, Range part) noexcept;
  // For a packet that was offered. Returns false if it must be tried later.
  bool fetch(Packet& packet, uint64_t address) noexcept;
  static void keep_fetched(const Packet& packet, const std::byte* room) noexcept;
  void advise() noexcept;
  void time_packet(Packet packet, BulkNote note) noexcept;
  template <class Copy>
  bool while_copying(Copy copy) const noexcept;
  Direct account(bool copied, size_t size) noexcept;
  void note_refusal() noexcept;
  std::string reason() const;

  RingWriter out_;
  RingReader in_;
  // The state of the inbound ring. It is polled unless parked.
  PollState watch_ = PollState::parked;
  // A reservation has failed since the endpoint last prepared to sleep.
  bool blocked_ = false;
  bool hello_sent_ = false;
  // The peer no longer reads this link.
  bool has_peer_left_ = false;
  // The peer had a socket file in our directory when we connected, so that file can tell whether it
  // closed or died.
  bool has_file_ = false;
  // What the last probe of the peer's socket showed.
  Presence presence_ = Presence::listening;
  // A shortage kept us from waking the peer.
  bool owes_wakeup_ = false;
  bool has_seen_bounce_ = false;
  // The peer took our last offer.
  bool was_offer_taken_ = false;
  uint8_t doorbell_bit_ = 0;
  Route route_ = Route::network_namespace;
  Doorbell* peer_doorbell_ = nullptr;

  Transport& transport_;
  Stats& stats_;
  BulkWriter bulk_;
  OfferTrials offer_trials_;
  // The packets that we had taken from the peer when we last considered an offer.
  uint32_t read_at_offer_ = 0;
  Advice advice_;
  CopyChooser::LinkState choices_;
  PeerMemory memory_;
  WriteGuards guards_;
  Mapping out_memory_;
  Mapping in_memory_;
  Mapping segment_memory_;
  Mapping bounce_memory_;
  // From the peer's hello, or 0.
  uint64_t peer_token_ = 0;
  // Open while we wait for the answer to our challenge or hello.
  UniqueFd socket_;
  Digest awaited_proof_{};
  uint8_t probes_ = 0;
  Nanos last_probe_;
  ListHook by_bit_;
  // In the list of links that are still connecting, or in that of closing links.
  ListHook transition_hook_;
};

}  // namespace keel::shm

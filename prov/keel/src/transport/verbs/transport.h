// An endpoint's links to peers over RDMA.
#pragma once

#include <cstring>
#include <optional>
#include <unordered_map>

#include "transport/verbs/handshake.h"
#include "transport/verbs/link.h"

namespace keel::verbs {

class Transport final : public EventTarget {
 public:
  // Listens on `port`, or on any if it is 0. Throws FI_EADDRINUSE if it is taken.
  Transport(const TransportContext& context, Device& device, uint16_t port);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  uint16_t port() const;
  Link& connect(const Address& peer);

  // Hands each packet that has arrived to `handler(link, packet)`. Returns the completions seen.
  template <class Handler>
  unsigned poll(Handler handler) {
    if (links_.empty()) return 0;
    flush_batch();
    unsigned seen = 0;
    for (size_t index = 0; queues_ && index < queues_->completion_queue_count(); ++index) {
      ibv_wc completions[kPollBatch];
      const int count = ibv_poll_cq(queues_->completion_queue(index), kPollBatch, completions);
      if (count < 0) fail_all("the completion queue cannot be polled");
      for (int i = 0; i < count; ++i, ++seen) {
        Packet packet;
        if (Link* link = digest(completions[i], packet)) handler(*link, packet);
      }
    }
    if (seen != 0) {
      flush_batch();
      queues_->refill();
    } else if (!closing_.empty()) {
      seen = reap();
    }
    return seen;
  }

  // Posts the requests that were held back for more.
  void flush_batch() {
    if (batch_size_ != 0) post_batch();
  }

  // Handles what the endpoint's descriptors have to say.
  void service();
  void tick();
  // For a peer that we are waiting for: if it is silent, makes its device answer.
  static void probe(Link& link, Nanos time);
  // Stops all traffic at once, so that no peer touches our memory afterwards.
  void halt();

  // After this, one more poll decides whether the endpoint may sleep.
  void request_wakeups();
  bool needs_ticks() const;

  void on_device_event(ibv_event_type event) override;

 private:
  friend class Link;
  static constexpr int kPollBatch = 16;
  static constexpr size_t kBatchSize = 16;
  // With the device's own fields, this makes a request of 256 bytes on common hardware.
  static constexpr size_t kLargestInline = 216;
  // 4.096 us << 18 is 1.07 s, so seven tries give up on a silent peer after 7.5 s. The connection
  // manager's choice varies with the kernel and the subnet, from half to twice that or more.
  static constexpr uint8_t kAckTimeout = 18;

  Queues& open_queues();
  Handle<ibv_mw> take_window();
  // Starts or continues a batch for this link, and returns room for its next inline payload.
  std::byte* stage_for(Link& link);
  ibv_send_wr& add_to_batch(const ibv_send_wr& work, const ibv_sge& piece);
  void post_batch();
  // Returns the link if the completion brought a packet.
  Link* digest(const ibv_wc& completion, Packet& packet);

  Link& new_link(const Address& peer);
  void destroy(Link& link);
  void close(Link& link, Error cause);
  void fail_all(const char* cause);
  unsigned reap();

  Hello own_hello(uint64_t to, Refusal refusal) const;
  rdma_conn_param parameters(const Link& link, const Hello& hello) const;
  void resolve(Link& link);
  void read_connection_events();
  void on_connection_event(Link& link, const rdma_cm_event& event);
  void request(Link& link);
  void postpone(Link& link, Nanos delay);
  void start_over(Link& link);
  void on_silence(Link& link);
  void on_deadline(Link& link);
  void check_deadlines();
  void on_accepted(Link& link, const rdma_cm_event& event);
  void on_rejected(Link& link, const rdma_cm_event& event);
  void on_request(const rdma_cm_event& event);
  Refusal admit(Handle<rdma_cm_id>& id, const rdma_cm_event& event);
  void greeted(Link& link, const Hello& hello);
  void established(Link& link);

  const TransportContext context_;
  Device& device_;
  Handle<rdma_event_channel> channel_;
  Handle<rdma_cm_id> listener_;
  size_t eager_limit_ = 0;
  std::optional<Queues> queues_;
  std::vector<Handle<ibv_mw>> free_windows_;

  // Owns every link.
  List<Link, &Link::in_transport_> links_;
  List<Link, &Link::unsettled_> timed_;
  List<Link, &Link::unsettled_> closing_;
  std::unordered_map<uint32_t, Link*> by_number_;

  Link* batch_link_ = nullptr;
  size_t batch_size_ = 0;
  ibv_send_wr batch_[kBatchSize];
  ibv_sge batch_pieces_[kBatchSize];
  alignas(8) std::byte batch_payloads_[kBatchSize][kLargestInline];
};

}  // namespace keel::verbs

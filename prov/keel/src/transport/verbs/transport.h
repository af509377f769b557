// An endpoint's links to peers over RDMA.
#pragma once

#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <unordered_map>

#include "base/per_process.h"
#include "transport/verbs/cm_event.h"
#include "transport/verbs/link.h"
#include "transport/verbs/silences.h"

namespace keel::verbs {

Error completion_error(ibv_wc_status status, const Device& device);

class Transport final : public keel::Transport {
 public:
  // A spare is on a second port, and carries the associations that the first cannot.
  struct Role {
    // The transport is on a port other than the rank's own. It may stand in for that port, carry
    // rails, or both.
    bool is_spare = false;
    bool is_ordered = true;
    bool has_rails = false;
  };

  Transport(const TransportContext& context, Device& device, Role role);
  ~Transport() override;

  std::string_view obstacle(const Address& peer) const noexcept override;
  keel::Link& connect(const Address& peer, const LinkHistory& history) override;
  std::string_view expected_silence(const Address& peer) const noexcept override;
  void note_peers_silence() noexcept override;
  uint32_t replay_limit() const noexcept override;
  Ip spare_ip() const noexcept override {
    return role_.is_spare && role_.is_ordered ? device_.port().ip : Ip();
  }
  std::vector<RailAddress> rail_addresses(const keel::Link& ordered) const override;
  keel::Link& connect_rail(const Address& peer, const RailRequest& request) override;
  // A spare closes no link to make room, and passes the peers that do not fit on to the next
  // transport.
  const LinkQuota* quota() const noexcept override {
    return role_.is_spare ? nullptr : &budget_.quota;
  }
  bool takes_introductions() const noexcept override {
    return !role_.is_spare && device_.port().is_infiniband();
  }
  keel::Link& introduce(const Address& peer) override;

  bool needs_polls() const noexcept override { return !links_.empty(); }
  unsigned poll() noexcept override;
  bool allows_quick_polls() const noexcept override {
    return closing_.empty() && spent_.empty() && !has_news_ && queues_ &&
           queues_->completion_queue_count() == 1;
  }
  bool looks_idle() noexcept override;
  void handle_events() noexcept override;
  void tick() noexcept override;
  bool needs_ticks() const noexcept override;
  void request_wakeups() noexcept override;
  bool has_packets() const noexcept override {
    return !pending_.empty() || !closing_.empty() || polled_count_ != 0;
  }

 private:
  friend class Link;
  friend class RmaChannel;
  static constexpr uint32_t kCachedEagerLimit = 16 << 10;
  static constexpr int kPollBatch = 16;
  static constexpr size_t kBatchSize = 16;
  // With the device's own fields, this makes a request of 256 bytes on common hardware.
  static constexpr size_t kLargestInline = 216;

  static constexpr uint8_t kMostReadsInFlight = 16;
  // 7 means for ever: a receiver that is slow or stopped is not dead.
  static constexpr uint8_t kReceiverNotReadyRetries = 7;
  // The kernel would repeat a request only after 4 s. An attempt's time doubles with each restart,
  // but stays well below the 17 minutes for which an accepting kernel waits for us.
  static constexpr Nanos kAttemptTime = 2 * kSecond;
  static constexpr uint8_t kMostDoublings = 6;

  static constexpr int kResolveTimeoutMs = 1500;
  // The connection manager's reason for a rejection when nothing listens at the port.
  static constexpr int kNoListener = 8;
  // The connection manager's reason for a rejection by the listener itself.
  static constexpr int kRejectedByConsumer = 28;
  // For a request that is only to be rejected. It is the number of the management queue pair, which
  // no connection has.
  static constexpr uint32_t kManagementQueuePair = 1;

  // A peer's request that waits for a queue pair, or for an earlier link to go.
  struct Pending {
    Handle<rdma_cm_id> id;
    CmEvent event;
    bool needs_room = false;
    // `key` and `peer` are set once the initiator has proved itself.
    std::optional<ProofKey> key{};
    Address peer{};
    // Our own request to the address that the initiator has stated; see address_check.cpp.
    Handle<rdma_cm_id> check{};
    // The result of `check`, once it has ended.
    std::optional<Refusal> verdict_on_address{};
  };

  void open_listener();
  void listen();
  Handle<rdma_cm_id> create_id(Link* link);
  Queues& open_queues();
  size_t eager_limit() const noexcept;
  Handle<ibv_mw> take_window();
  // Takes `window` for later use, if there is memory to list it.
  void keep_window(Handle<ibv_mw>& window) noexcept;
  // Starts or continues a batch for this link, and returns room for its next inline payload.
  std::byte* stage_for(Link& link);
  // Its caller sets the opcode and flags, and the fields that the opcode uses.
  ibv_send_wr& add_to_batch(const ibv_sge& piece);
  // Posts the requests that were held back for more.
  void flush_batch() {
    if (batch_size_ != 0) batch_link_->post_chain(*batch_, std::exchange(batch_size_, 0));
  }
  unsigned digest_polled();
  void digest(Link& link, const ibv_wc& completion);
  void recycle_orphan(const ibv_wc& completion);
  const ibv_wc* receive(Link& link, const ibv_wc* first, const ibv_wc* end);
  [[gnu::noinline]] void receive_failed(Link& link, const ibv_wc& completion);
  unsigned deliver(Link& link);
  unsigned take_arrivals();
  void share_out_credit(Nanos time);

  Link& new_link(const Address& peer);
  void destroy(Link& link);
  [[gnu::noinline]] void close(Link& link, Error cause);
  unsigned reap();

  // In connect.cpp.
  Hello own_hello(const Link* link, Refusal refusal) const;
  rdma_conn_param parameters(const Link& link, const Hello& hello) const;
  void resolve(Link& link);
  void read_connection_events();
  void on_connection_event(Link& link, const CmEvent& event);
  void request(Link& link);
  void postpone(Link& link, Nanos delay);
  void back_off(Link& link);
  void start_over(Link& link);
  void on_failure(Link& link, const std::string& cause);
  void on_silence(Link& link);
  void on_deadline(Link& link);
  void check_deadlines();
  void on_accepted(Link& link, const CmEvent& event);
  void on_rejected(Link& link, const CmEvent& event);
  void verify(Link& link, const Hello& hello) const;
  void take_hello(Link& link, const Hello& hello);

  // In path_test.cpp.
  [[gnu::noinline]] bool takes_test(Link& link, const ibv_wc& completion);
  void established(Link& link);
  Error failed_test() const;
  void note_silence(const Link& link) const noexcept;

  // In port_events.cpp.
  [[gnu::noinline]] void fail_all(const Error& cause);
  void on_event(const EventMailbox::Event& event);
  void read_mailbox();
  void on_listener_event(rdma_cm_event_type type) noexcept;
  void listen_again() noexcept;

  // In accept.cpp.
  void on_request(const CmEvent& event);
  void accept_pending();
  void reject(rdma_cm_id* request, Refusal why);
  // Returns false if the request has to wait.
  bool answer(Pending& pending);
  Refusal authenticate(Pending& pending);
  std::optional<Refusal> admit(Pending& pending);
  void accept(Link& link, const Pending& pending, const Hello& hello);
  void abandon_acceptance(Link& link, const Error& cause, Refusal why);
  void break_standstill(Nanos time);

  // In address_check.cpp.
  void begin_address_check(Pending& pending);
  void continue_address_check(Pending& pending, const CmEvent& event) noexcept;

  const TransportContext context_;
  Device& device_;
  const Role role_;
  Silences& silences_ = per_process<Silences>();
  EventMailbox mailbox_{device_.context()};
  QueuePairBudget budget_{device_, mailbox_, context_.stats, context_.clock};
  // Null if the port has no IP address.
  Handle<rdma_event_channel> channel_;
  // Null if the port has no IP address, and while that address has no device.
  Handle<rdma_cm_id> listener_;
  Nanos next_listen_ = 0;
  bool has_left_device_ = false;
  mutable uint32_t packet_limit_ = 0;
  std::optional<Queues> queues_;
  std::vector<Handle<ibv_mw>> free_windows_;

  // Owns every link.
  List<Link, &Link::in_transport_> links_;
  List<Link, &Link::transition_hook_> timed_;
  List<Link, &Link::transition_hook_> closing_;
  std::unordered_map<uint32_t, Link*> by_number_;

  // The links with packets to deliver, buffers to post again, or credit to return.
  List<Link, &Link::in_spent_> spent_;
  std::list<Pending> pending_;
  // The proofs of the challenges that have not been answered, by their nonces, which count up.
  std::map<uint64_t, Digest> challenges_;
  uint64_t challenges_made_ = 0;
  // When we withdraw a request of ours, if our requests have taken all the room.
  std::optional<Nanos> standstill_ends_;
  Nanos next_sharing_out_ = 0;

  // How many entries of `polled_` have yet to be handled. Negative for an error.
  int polled_count_ = 0;
  ibv_wc polled_[kPollBatch];
  // Something has happened that may let a request go on, so `accept_pending` must run.
  bool has_news_ = false;
  size_t early_channels_ = 0;

  // For an inline send that is in no batch.
  ibv_sge lone_piece_{};
  ibv_send_wr lone_send_ = [this] {
    ibv_send_wr work{};
    work.sg_list = &lone_piece_;
    work.num_sge = 1;
    return work;
  }();
  Link* batch_link_ = nullptr;
  size_t batch_size_ = 0;
  ibv_send_wr batch_[kBatchSize];
  ibv_sge batch_pieces_[kBatchSize];
  alignas(8) std::byte batch_payloads_[kBatchSize][kLargestInline];
};

}  // namespace keel::verbs

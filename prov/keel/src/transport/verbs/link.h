// A reliable connection to one peer, and its send queue.
#pragma once

#include <boost/circular_buffer.hpp>
#include <functional>

#include "base/list.h"
#include "transport/transport.h"
#include "transport/verbs/handshake.h"
#include "transport/verbs/notice.h"
#include "transport/verbs/queue_pairs.h"
#include "transport/verbs/queues.h"
#include "transport/verbs/read_canary.h"
#include "transport/verbs/rma_channel.h"

namespace keel::verbs {

class Transport;

class Link final : public keel::Link, public DirectIo, public DeviceRma, public Introduction {
 public:
  Link(Transport& transport, const Address& peer, Stats& stats);
  ~Link();

  std::byte* reserve(size_t size) noexcept override;
  void commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept override;
  uint64_t send_whole(const PacketHeader* packet, size_t size) noexcept override;
  // In work requests: `sent` counts those posted, and `arrived` those that the peer's device has
  // confirmed.
  LinkCounts counts() const noexcept override { return {posted_, UINT64_MAX, confirmed_}; }
  bool confirm_arrival() noexcept override;

  RemoteKey make_rkey(LocalBuffer buffer, Access access) noexcept override;
  void release_rkey(const RemoteKey& rkey) noexcept override;
  bool uses_region(memory::Desc desc) const noexcept override;
  void distrust(LocalBuffer buffer) noexcept override;
  void return_rkey(RemoteBuffer buffer) noexcept override { returned_key_ = buffer.key; }
  Direct read(LocalBuffer to, RemoteBuffer from, void* request) noexcept override;
  Direct write(LocalBuffer from, RemoteBuffer to, void* request) noexcept override;

  bool can_access(uint64_t key) const noexcept override;
  OneSided access(Access access, LocalBuffer local, RemoteBuffer region,
                  void* request) noexcept override;

  LinkActivity activity() const noexcept override { return {activity_, activity_, traffic_}; }
  bool nudge() noexcept override;

  // `own_info` and `meet` are in introduction.cpp.
  std::vector<std::byte> own_info() override;
  void meet(std::span<const std::byte> bytes) override;
  // In path_test.cpp.
  void test_path() noexcept override;

  void check_liveness(Nanos time, bool awaited) noexcept override;
  bool say_goodbye() noexcept override;
  void abort(Error cause) noexcept override;
  void cut(Error cause) noexcept override;
  bool probe() noexcept override;
  PathReport describe() const override {
    return {FI_KEEL_PATH_VERBS, FI_KEEL_STAGING_RING, reason(), route()};
  }
  LinkHealth health() const override;

 private:
  friend class Transport;
  friend class RmaChannel;
  enum class Phase : uint8_t { resolving, requested, postponed, accepted, testing, established };

  // What stands behind a RemoteKey.
  struct KeyGrant {
    Lease lease;
    // Null if the peer has the registration's own key.
    Handle<ibv_mw> window;
    uint32_t key;
    // The peer has invalidated the window.
    bool is_shut;
    // How long the peer's device needs to move the key's bytes. It becomes 0 once `nudge` has
    // allowed for that time.
    Nanos transfer_time;
    ListHook hook;
  };

  // What ends with the last work request of a read or write.
  struct OnCompletion {
    Lease lease;
    // For LinkOwner::direct_finished.
    void* finished = nullptr;
    ReadCanary canary;
  };

  struct WorkRequest {
    ibv_send_wr work{};
    ibv_sge piece{};
    OnCompletion aftermath;
  };

  static constexpr size_t kSlots = kDeepestSendQueue + 1;

  std::string reason() const;
  std::string route() const;
  void on_device_event(ibv_event_type event) noexcept;
  void open_queue_pair();
  void create_queue_pair();
  void destroy_queue_pair() noexcept;
  void replace_queue_pair();
  void enable(ibv_qp& queue_pair, const std::function<void(ibv_qp_attr&)>& adjust);
  void fill_from_infos(ibv_qp_attr& wanted) const;
  // Null if there is no memory for it.
  RmaChannel* rma_channel() noexcept;
  // Whether its queue pair is connected.
  bool is_up() const { return phase_ >= Phase::testing && state != State::closing; }
  bool is_idle() const { return posted_ == completed_ && (!rma_ || rma_->is_idle()); }

  bool has_room() const { return posted_ - completed_ < depth_ - 1; }
  bool make_waiting_room(size_t requests) noexcept;
  bool may_post(const WorkRequest& request) const;
  void submit(const WorkRequest& request, bool signalled);
  void post(const WorkRequest& request);
  bool can_send() const { return state == State::ready && has_room() && waiting_.empty(); }
  bool number(ibv_send_wr& work, unsigned flags);
  void post_chain(ibv_send_wr& first, size_t count);
  [[gnu::cold, gnu::noinline]] void cannot_post(int failure);
  void make_send(ibv_send_wr& work, unsigned flags, std::optional<uint32_t> window_to_shut);
  static WorkRequest marker(const OnCompletion& aftermath);
  void post_marker();
  bool send_notice(Notice notice, bool is_solicited) noexcept;
  void post_notice(Notice notice, bool is_solicited) noexcept;
  void send_answer(Notice notice) noexcept;
  void on_notice(Notice notice) noexcept;
  void on_credit(uint32_t count) noexcept;
  void on_recall() noexcept;
  // Posts the link's used receive buffers again, and returns their credit to the peer. Returns
  // false if it must be called again.
  bool replenish() noexcept;
  void recall_credit() noexcept;
  Direct start_transfer(Access access, LocalBuffer local, RemoteBuffer remote_buffer,
                        void* finished);
  void finish_transfer(const OnCompletion& aftermath);
  void retire_through(uint64_t id, bool succeeded);
  void note_shut(uint32_t key) noexcept;
  void end_grant(KeyGrant& grant);

  Transport& transport_;
  Stats& stats_;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  uint64_t confirmed_ = 0;
  uint64_t last_signalled_ = 0;
  uint64_t activity_ = 0;
  uint64_t traffic_ = 0;
  uint32_t depth_ = 0;
  // Small sends are signalled only to free their slots in the queue.
  uint32_t signal_interval_ = 0;
  uint32_t inline_limit_ = 0;
  // The packets that the peer has buffers for.
  uint32_t credits_ = 0;
  uint32_t buffers_held_ = 0;
  Buffer reserved_;
  // Requests that could not be posted yet. Packets wait until it is empty, which keeps order.
  boost::circular_buffer<WorkRequest> waiting_;
  // `buffers_` and `aftermaths_` are indexed by the request's number, and an entry is empty once
  // its request has ended.
  Buffer buffers_[kSlots];
  // Made at the first read or write, since most links have none.
  std::unique_ptr<OnCompletion[]> aftermaths_;
  List<KeyGrant> grants_;
  // The peer's key that the next packet gives back, or 0.
  uint64_t returned_key_ = 0;
  bool has_just_bound_ = false;
  std::unique_ptr<RmaChannel> rma_;
  // How often the peer has asked to open an RmaChannel, counted even if there is no memory for one.
  uint32_t peer_generation_ = 0;
  // Packets that have come. They wait here only while there is no memory for them.
  List<Received> undelivered_;
  std::optional<Inbox> inbox_;
  bool lacks_credit_ = false;
  bool owes_answer_ = false;
  // The peer has sent packets since the last Transport::share_out_credit.
  bool has_streamed_ = false;
  // The peer has been asked to give back its credit since its last packet.
  bool was_recalled_ = false;
  // No nudge is sent before this time unless the peer is heard from, since it would only take
  // another receive buffer.
  Nanos next_nudge_ = 0;
  // Our QpInfo and then the peer's. Set only if the connection manager has no part in the link.
  std::unique_ptr<std::array<QpInfo, 2>> infos_;
  uint16_t partition_index_ = 0;
  bool has_given_info_ = false;

  Phase phase_ = Phase::resolving;
  // The back-offs of this link's handshake, which lengthen the next one. It needs no reset: a link
  // that has been up never connects again.
  unsigned pauses_ = 0;
  // Failures since the peer's host last answered.
  unsigned failures_ = 0;
  // When such failures become final.
  Nanos give_up_at_ = 0;
  // Attempts that were abandoned because one side was away.
  uint8_t restarts_ = 0;
  uint8_t generation_ = 0;
  // The proof of the handshake's last message.
  Digest last_proof_{};
  // The nonce of a challenge that we are to answer.
  std::optional<uint64_t> challenge_;
  bool awaits_challenge_ = false;
  bool has_accepted_ = false;
  // See LinkHistory::has_other_way.
  bool has_other_way_ = false;
  bool has_had_test_ = false;
  // The current request goes to port 0, only to learn that the peer's kernel is there.
  bool is_probe_ = false;
  bool is_overdue_ = false;
  bool receives_ended_ = false;
  bool drained_ = false;
  bool heard_from_ = false;
  bool has_said_goodbye_ = false;
  // When a request is repeated or abandoned, or a ready link is probed.
  Nanos deadline_ = 0;
  Nanos closed_at_ = 0;
  ibv_cq* completion_queue_ = nullptr;
  QueuePair queue_pair_;
  Handle<rdma_cm_id> id_;
  ListHook in_transport_;
  // In the list of links that connect against a deadline, or in that of closing links.
  ListHook transition_hook_;
  ListHook in_spent_;
};

}  // namespace keel::verbs

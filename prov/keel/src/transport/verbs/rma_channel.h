// The queue pairs on which one link's puts and gets go straight to the peer's device.
//
// A wrong key, range or right puts both ends of a connection in the error state, so these queue
// pairs are apart from the link's own, and are replaced when that happens. Each direction has its
// own pair. What a refusal flushes has therefore had no effect, whereas a shared pair would also
// flush the other side's writes that had landed, and those must not be made again.
#pragma once

#include <array>
#include <span>

#include "transport/verbs/notice.h"
#include "transport/verbs/queue_pairs.h"
#include "transport/verbs/queues.h"
#include "transport/verbs/read_canary.h"

namespace keel::verbs {

class Link;
class Transport;

class RmaChannel {
 public:
  RmaChannel(Transport& transport, Link& link) : transport_(transport), link_(link) {}
  RmaChannel(const RmaChannel&) = delete;
  RmaChannel& operator=(const RmaChannel&) = delete;
  ~RmaChannel();

  // Asks the peer for its end of our direction. Only this step needs the peer's process.
  void open() noexcept;
  void on_notice(Notice notice) noexcept;

  OneSided access(Access access, LocalBuffer local, RemoteBuffer region, void* request) noexcept;
  void digest(const ibv_wc& completion) noexcept;
  bool is_paused() const;
  bool is_idle() const { return posted_ == completed_; }
  // Ends the peer's access, and flushes ours.
  void stop() noexcept;
  // How far our device got with the peer's requests. Call it some time after `stop`, when the
  // device has finished any packet that it had begun.
  RmaPosition served() const noexcept;

  // The channel was opened before any operation asked for it.
  bool is_early = false;

 private:
  // One less than a power of two, since `operations_` has one more entry.
  static constexpr uint32_t kDeepest = 31;

  enum class State : uint8_t { closed, opening, open, flushing };

  // What ends with a work request. Only an operation's last request has any.
  struct Operation {
    void* request = nullptr;
    Lease lease;
    // In place of a lease. A read is copied from there when it ends.
    Buffer bounce;
    std::span<std::byte> copy_to;
    ReadCanary canary;
    LocalBuffer local{};
    // The packets that the queue pair has been given, up to the end of this request.
    uint64_t packets = 0;
    bool is_put = false;
  };

  QueuePair create_queue_pair(ibv_cq* completions, uint32_t depth, uint32_t& inline_limit) const;
  Operation& operation_at(uint64_t number) const { return operations_[number % (kDeepest + 1)]; }
  uint32_t depth() const;
  void connect(ibv_qp& own, uint32_t other, uint32_t generation, bool is_target);
  bool has_put() const;
  void answer(uint32_t initiator) noexcept;
  void close(Nanos pause) noexcept;
  bool post(ibv_send_wr work, ibv_sge piece, Operation operation) noexcept;
  void retire(const Operation& operation) noexcept;
  OneSidedEnd judge(ibv_wc_status status, bool is_unread) noexcept;

  Transport& transport_;
  Link& link_;

  State state_ = State::closed;
  // After a failure that may last, puts and gets go by packets until this time.
  Nanos next_try_ = 0;
  Nanos pause_after_flush_ = 0;
  // While the channel is flushing: the peer's device has said where it stopped.
  bool was_refused_ = false;
  uint32_t inline_limit_ = 0;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  // The sequence number at which our direction began. Each packet of a put, and of a get's
  // response, takes one.
  RmaPosition own_start_;
  // The sequence number at which the peer's direction began.
  RmaPosition peer_start_;
  uint32_t mtu_ = 0;
  // The packets that our queue pair has been given.
  uint64_t packets_ = 0;
  // How many of `packets_` the peer's device has confirmed.
  uint64_t confirmed_packets_ = 0;
  // `open` makes it, since many channels only ever serve the peer.
  std::unique_ptr<Operation[]> operations_;
  ibv_cq* completion_queue_ = nullptr;
  QueuePair initiator_;
  QueuePair target_;
  // How often we have asked to open the channel. The peer keeps the same count in
  // Link::peer_generation_.
  uint32_t own_generation_ = 0;
};

}  // namespace keel::verbs

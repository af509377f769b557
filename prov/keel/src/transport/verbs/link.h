// A reliable connection to one peer, and its send queue.
#pragma once

#include <list>

#include "base/link.h"
#include "base/list.h"
#include "transport/verbs/queues.h"

namespace keel::verbs {

class Transport;

class Link final : public keel::Link, public EventTarget {
 public:
  Link(Transport& transport, const Address& peer);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  std::byte* reserve(size_t size);
  void commit(const PacketHeader& header, size_t size, Urgency urgency);
  // Counts of work requests: those handed over, and those that the peer's device has confirmed.
  uint64_t sent() const { return posted_; }
  uint64_t arrived() const { return confirmed_; }
  // Whether everything has arrived; if not, makes sure that we will hear when it has.
  bool settle();

  RemoteKey make_rkey(std::byte* data, size_t size, Access access);
  void release_rkey(const RemoteKey& rkey);
  Direct read(std::byte* to, size_t size, RemoteBuffer from, void* transfer);
  Direct write(const std::byte* from, size_t size, RemoteBuffer to, void* transfer);

  // Goes down without delivering what is still on its way.
  void abort(Error cause);
  std::string reason() const;

  void on_device_event(ibv_event_type event) override;

 private:
  friend class Transport;
  enum class Phase : uint8_t { resolving, requested, postponed, accepted, established };

  // A buffer that is open to the peer.
  struct KeyedRegistration {
    memory::Registration* registration;
    // Null if the peer has the registration's own key.
    Handle<ibv_mw> window;
    uint32_t key;
    ListHook hook;
  };

  // What ends with a work request.
  struct Aftermath {
    Buffer buffer;
    memory::Registration* registration = nullptr;
    void* transfer = nullptr;
    KeyedRegistration* keyed = nullptr;
  };

  struct Request {
    ibv_send_wr work{};
    ibv_sge piece{};
    Aftermath aftermath;
  };

  void open_queue_pair();
  void create_queue_pair();
  void replace_queue_pair();
  void enable_queue_pair();

  bool has_room() const { return posted_ - completed_ < kSendQueueDepth - 1; }
  bool may_post(const Request& request) const;
  void submit(const Request& request, bool signalled);
  void post(const Request& request);
  void post_marker();
  Direct start_transfer(ibv_wr_opcode opcode, Range local, RemoteBuffer remote_buffer,
                        void* transfer);
  void retire_through(uint64_t id, bool succeeded);
  void end_keyed(KeyedRegistration& keyed, bool window_is_free);

  Transport& transport_;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  uint64_t confirmed_ = 0;
  uint64_t last_signalled_ = 0;
  uint32_t inline_limit_ = 0;
  uint32_t buffers_held_ = 0;
  Buffer reserved_;
  // Requests that could not be posted yet. Packets wait until it is empty, which keeps order.
  std::list<Request> waiting_;
  Aftermath aftermaths_[kSendQueueDepth + 1];
  List<KeyedRegistration> keyed_;

  Phase phase_ = Phase::resolving;
  // Failures in a row, and attempts that were abandoned because one side was away.
  uint8_t retries_ = 0;
  uint8_t restarts_ = 0;
  // This request goes to the peer's kernel, only to learn that it is there.
  bool knocks_ = false;
  bool is_overdue_ = false;
  bool aborted_ = false;
  bool receives_ended_ = false;
  bool drained_ = false;
  bool heard_from_ = false;
  // When a request is repeated or abandoned, or a ready link is probed.
  Nanos deadline_ = 0;
  Nanos closed_at_ = 0;
  ibv_cq* completion_queue_ = nullptr;
  Handle<ibv_qp> queue_pair_;
  Handle<rdma_cm_id> id_;
  ListHook in_transport_;
  // In the list of links that connect against a deadline, or in that of closing links.
  ListHook unsettled_;
};

}  // namespace keel::verbs

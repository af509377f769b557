#include "transport/verbs/link.h"

#include <cstring>

#include "base/assert.h"
#include "transport/verbs/region_key.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

// Small sends are signalled only to free their slots in the queue.
constexpr uint64_t kSignalInterval = 24;
// 0.64 ms between tries at a receiver with no buffer; the connection manager's choice is 655 ms.
constexpr uint8_t kReceiverNotReadyTimer = 12;
constexpr Nanos kProbeInterval = kSecond;

// In a RemoteBuffer's key, above the rkey: it is a window's, which its user must invalidate.
constexpr uint64_t kWindowKey = uint64_t{1} << 32;

}  // namespace

Link::Link(Transport& transport, const Address& peer, Stats& stats)
    : keel::Link(peer, stats.verbs_eager_bytes, stats.verbs_pipelined_bytes),
      transport_(transport) {
  caps.direct_read = true;
}

// The queue pair has stopped by now, so nothing touches the memory that is released here.
Link::~Link() {
  rma_.reset();
  retire_through(posted_, false);
  for (const WorkRequest& request : waiting_) transport_.device_.end_lease(request.aftermath.lease);
  while (!grants_.empty()) end_grant(grants_.front());
  for (; !undelivered_.empty(); undelivered_.pop_front())
    transport_.queues_->recycle(undelivered_.front().id);
  queue_pair_.reset();
  if (completion_queue_ != nullptr) transport_.queues_->release_completion_queue(completion_queue_);
}

// A real device's queues count against the memlock limit, which idle registrations may be using.
void Link::open_queue_pair() {
  if (queue_pair_) return;
  if (!make_waiting_room(0)) throw std::bad_alloc();
  try {
    create_queue_pair();
  } catch (const Error& error) {
    if (error.code() != FI_ENOMEM || !transport_.device_.cache().evict_idle()) throw;
    create_queue_pair();
  }
}

void Link::replace_queue_pair() {
  // The old one lives until the new one exists, so that their numbers differ.
  const Handle<ibv_qp> old = std::move(queue_pair_);
  if (old) transport_.by_number_.erase(old->qp_num);
  open_queue_pair();
}

void Link::create_queue_pair() {
  Queues& queues = transport_.open_queues();
  if (completion_queue_ == nullptr) completion_queue_ = queues.claim_completion_queue();
  // No query gives the inline limit, so ask for less until the device agrees.
  for (const uint32_t wanted : {uint32_t{Transport::kLargestInline}, 128U, 64U, 32U, 0U}) {
    ibv_qp_init_attr shape{};
    shape.qp_context = &transport_.mailbox_;
    shape.send_cq = shape.recv_cq = completion_queue_;
    shape.srq = queues.receive_queue();
    shape.cap = {kSendQueueDepth, 0, 1, 0, wanted};
    shape.qp_type = IBV_QPT_RC;
    queue_pair_.reset(ibv_create_qp(transport_.device_.protection_domain(), &shape));
    inline_limit_ = wanted;
    if (queue_pair_) break;
  }
  if (!queue_pair_) throw system_error("create a queue pair");
  try {
    transport_.by_number_[queue_pair_->qp_num] = this;
  } catch (const std::bad_alloc&) {
    queue_pair_.reset();
    throw;
  }
}

// The connection manager supplies the path, MTU, GID and sequence numbers.
void Link::enable(ibv_qp& queue_pair, const std::function<void(ibv_qp_attr&)>& adjust) {
  const ibv_device_attr& limits = transport_.device_.limits();
  for (const ibv_qp_state next : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr wanted{};
    wanted.qp_state = next;
    int mask = 0;
    checked(rdma_init_qp_attr(id_.get(), &wanted, &mask), "get queue pair attributes");
    wanted.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    wanted.min_rnr_timer = kReceiverNotReadyTimer;
    wanted.timeout = Transport::kAckTimeout;
    wanted.max_dest_rd_atomic =
        static_cast<uint8_t>(std::min<int>(wanted.max_dest_rd_atomic, limits.max_qp_rd_atom));
    wanted.max_rd_atomic =
        static_cast<uint8_t>(std::min<int>(wanted.max_rd_atomic, limits.max_qp_init_rd_atom));
    adjust(wanted);
    require_success(ibv_modify_qp(&queue_pair, &wanted, mask), "enable a queue pair");
  }
}

std::byte* Link::reserve(size_t size) noexcept {
  if (state != State::ready || !has_room() || !waiting_.empty()) return nullptr;
  std::byte* staging = transport_.stage_for(*this);
  if (sizeof(PacketHeader) + size <= inline_limit_) {
    reserved_ = {staging, 0};
  } else {
    reserved_ = transport_.queues_->next_send_buffer(buffers_held_);
    if (reserved_.data == nullptr) return nullptr;
  }
  return reserved_.data + sizeof(PacketHeader);
}

void Link::commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept {
  const auto length = static_cast<uint32_t>(sizeof header + size);
  const bool is_inline = length <= inline_limit_;
  // An unsignalled send would keep its buffer until the connection's next traffic.
  // And a bind that has to lead the queue would need a marker to learn that it is empty.
  const uint64_t returned = std::exchange(returned_key_, 0);
  const bool shuts_window = (returned & kWindowKey) != 0;
  const bool clears_way =
      (std::exchange(has_just_bound_, false) || shuts_window) && transport_.device_.repeats_binds();
  const bool signalled = !is_inline || clears_way || urgency == Urgency::confirm ||
                         posted_ - last_signalled_ + 1 >= kSignalInterval;
  std::memcpy(reserved_.data, &header, sizeof header);

  WorkRequest request;
  request.work.opcode = shuts_window ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND;
  request.work.invalidate_rkey = static_cast<uint32_t>(returned);
  request.work.send_flags = (is_inline ? IBV_SEND_INLINE : 0) | (signalled ? IBV_SEND_SIGNALED : 0);
  request.piece = {reinterpret_cast<uintptr_t>(reserved_.data), length, reserved_.key};
  if (!is_inline) {
    request.aftermath.buffer = transport_.queues_->take_send_buffer();
    ++buffers_held_;
  }
  post(request);
  if (urgency != Urgency::more) transport_.flush_batch();

  Stats& stats = transport_.context_.stats;
  ++stats.verbs_sends;
  stats.verbs_inline_sends += is_inline ? 1 : 0;
  stats.verbs_signalled_sends += signalled ? 1 : 0;
}

void Link::post(const WorkRequest& request) {
  transport_.stage_for(*this);
  aftermaths_[++posted_ % std::size(aftermaths_)] = request.aftermath;
  ibv_send_wr& work = transport_.add_to_batch(request.work, request.piece);
  work.wr_id = posted_;
  if (posted_ - last_signalled_ >= kSignalInterval) work.send_flags |= IBV_SEND_SIGNALED;
  if ((work.send_flags & IBV_SEND_SIGNALED) != 0) last_signalled_ = posted_;
}

// One more place is kept for the answer to a notice, which cannot be declined.
bool Link::make_waiting_room(size_t requests) noexcept {
  const size_t needed = waiting_.size() + requests + 1;
  try {
    if (waiting_.capacity() < needed) waiting_.set_capacity(2 * needed);
    return true;
  } catch (...) {
    return false;
  }
}

bool Link::may_post(const WorkRequest& request) const {
  const bool must_lead =
      request.work.opcode == IBV_WR_BIND_MW && transport_.device_.repeats_binds();
  return must_lead ? posted_ == completed_ : has_room();
}

// Unsignalled requests stay in the batch: a packet always follows them.
void Link::submit(const WorkRequest& request, bool signalled) {
  WorkRequest marked = request;
  if (signalled) marked.work.send_flags |= IBV_SEND_SIGNALED;
  if (!waiting_.empty() || !may_post(marked)) {
    KEEL_ASSERT(!waiting_.full());
    waiting_.push_back(marked);
    settle();
    return;
  }
  post(marked);
  if (signalled) transport_.flush_batch();
}

// An empty write needs no key, no receive buffer and no help from the peer's process, and its
// completion covers everything before it. One slot of the queue is kept for it.
void Link::post_marker() {
  if (posted_ - completed_ == kSendQueueDepth) return;
  WorkRequest request;
  request.work.opcode = IBV_WR_RDMA_WRITE;
  request.work.send_flags = IBV_SEND_SIGNALED;
  post(request);
  transport_.flush_batch();
}

bool Link::settle() noexcept {
  if (state != State::ready || is_idle()) return true;
  if (posted_ != completed_ && last_signalled_ != posted_) post_marker();
  return false;
}

void Link::retire_through(uint64_t id, bool succeeded) {
  while (completed_ < std::min(id, posted_)) {
    const Aftermath aftermath = aftermaths_[++completed_ % std::size(aftermaths_)];
    if (aftermath.buffer.data != nullptr) {
      transport_.queues_->give_back(aftermath.buffer);
      --buffers_held_;
    }
    if (aftermath.lease) transport_.device_.end_lease(aftermath.lease);
    if (aftermath.finished != nullptr && succeeded && !aborted_) {
      ++activity_;
      transport_.context_.owner.direct_finished(aftermath.finished);
    }
  }
  for (; state == State::ready && !waiting_.empty() && may_post(waiting_.front());
       waiting_.pop_front())
    post(waiting_.front());
  if (!waiting_.empty()) settle();
}

RemoteKey Link::make_rkey(LocalBuffer buffer, Access access) noexcept {
  Device& device = transport_.device_;
  if (state != State::ready || buffer.size > device.largest_rkey() || !make_waiting_room(1))
    return {};
  const bool writes = access == Access::write;
  const Lease lease = device.lease(
      buffer, writes ? memory::kLocalWrite | memory::kRemoteWrite : memory::kRemoteRead);
  if (!lease) return {};
  auto* grant = new (std::nothrow) KeyGrant{lease, nullptr, 0, false, {}};
  if (grant == nullptr) {
    device.end_lease(lease);
    return {};
  }
  grants_.push_back(*grant);
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  if (!device.has_windows() || !lease.is_writable()) return {{address, lease.region().rkey}, grant};

  // The window gives this peer these bytes for this transfer, whatever else the registration
  // covers and however long it is kept.
  grant->window = transport_.take_window();
  if (!grant->window) {
    end_grant(*grant);
    return {};
  }
  // The window keeps its old key meanwhile: drivers read that when the request is posted.
  grant->key = ibv_inc_rkey(grant->window->rkey);
  WorkRequest request;
  request.work.opcode = IBV_WR_BIND_MW;
  request.work.bind_mw = {
      grant->window.get(),
      grant->key,
      {&lease.region(), address, buffer.size,
       static_cast<unsigned>(writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ)}};
  submit(request, false);
  has_just_bound_ = true;
  ++transport_.context_.stats.verbs_window_binds;
  return {{address, kWindowKey | grant->key}, grant};
}

bool Link::holds(memory::Desc desc) const noexcept {
  return std::ranges::any_of(grants_, [&](const KeyGrant& grant) {
    return grant.lease.pinned != nullptr && grant.lease.pinned->desc == desc;
  });
}

void Link::note_shut(uint32_t key) noexcept {
  const auto grant = std::ranges::find_if(
      grants_, [&](const KeyGrant& each) { return each.window && each.key == key; });
  if (grant != grants_.end()) grant->is_shut = true;
}

// The peer's last packet has invalidated the window, so it is shut before the application hears
// that its buffer is free. Otherwise only stopping the queue pair shuts it that soon.
void Link::release_rkey(const RemoteKey& rkey) noexcept {
  auto& grant = *static_cast<KeyGrant*>(rkey.handle);
  if (!grant.window || grant.is_shut) return end_grant(grant);
  if (state == State::ready) abort({FI_EIO, "the peer ended a transfer and kept its key"});
}

void Link::end_grant(KeyGrant& grant) {
  if (grant.is_shut) {
    grant.window->rkey = grant.key;
    transport_.keep_window(grant.window);
  }
  // A registration cannot end while a window is bound to it.
  grant.window.reset();
  transport_.device_.end_lease(grant.lease);
  delete &grant;
}

Direct Link::read(LocalBuffer to, RemoteBuffer from, void* request) noexcept {
  return start_transfer(IBV_WR_RDMA_READ, to, from, request);
}

Direct Link::write(LocalBuffer from, RemoteBuffer to, void* request) noexcept {
  return start_transfer(IBV_WR_RDMA_WRITE, from, to, request);
}

Direct Link::start_transfer(ibv_wr_opcode opcode, LocalBuffer local, RemoteBuffer remote_buffer,
                            void* finished) {
  const bool reads = opcode == IBV_WR_RDMA_READ;
  Device& device = transport_.device_;
  if (state != State::ready || !make_waiting_room(local.size / device.largest_transfer() + 1))
    return Direct::refused;
  const Lease lease = device.lease(local, reads ? memory::kLocalWrite : memory::kLocalRead);
  if (!lease) return Direct::refused;
  for (size_t done = 0; done < local.size;) {
    const size_t size = std::min(local.size - done, device.largest_transfer());
    WorkRequest request;
    request.work.opcode = opcode;
    request.work.wr.rdma = {remote_buffer.address + done, static_cast<uint32_t>(remote_buffer.key)};
    request.piece = {local.range().start + done, static_cast<uint32_t>(size), lease.region().lkey};
    done += size;
    if (done == local.size) request.aftermath = {{}, lease, finished};
    submit(request, true);
  }
  Stats& stats = transport_.context_.stats;
  (reads ? stats.verbs_rdma_read_bytes : stats.verbs_rdma_write_bytes) += local.size;
  return Direct::started;
}

RmaChannel* Link::rma_channel() noexcept {
  if (!rma_) rma_.reset(new (std::nothrow) RmaChannel(transport_, *this));
  return rma_.get();
}

bool Link::can_access(uint64_t key) const noexcept {
  return RegionKey::parse(key) && (!rma_ || !rma_->is_paused());
}

OneSided Link::access(Access access, LocalBuffer local, RemoteBuffer region,
                      void* request) noexcept {
  RmaChannel* channel = rma_channel();
  return channel != nullptr ? channel->access(access, local, region, request) : OneSided::refused;
}

bool Link::send_notice(Notice notice, bool is_solicited) noexcept {
  if (state != State::ready || has_said_goodbye_ || !make_waiting_room(1)) return false;
  post_notice(notice, is_solicited);
  return true;
}

void Link::post_notice(Notice notice, bool is_solicited) noexcept {
  WorkRequest request;
  request.work.opcode = IBV_WR_SEND_WITH_IMM;
  request.work.send_flags = is_solicited ? IBV_SEND_SOLICITED : 0;
  request.work.imm_data = notice.immediate();
  submit(request, false);
  transport_.flush_batch();
}

// A peer asks one thing at a time, so only one that breaks the protocol can find no room.
void Link::send_answer(Notice notice) noexcept {
  if (waiting_.full()) return abort({FI_EIO, "the peer sent a notice out of turn"});
  if (state == State::ready && !has_said_goodbye_) post_notice(notice, false);
}

void Link::on_notice(Notice notice) noexcept {
  if (notice.type == Notice::Type::nudge || state != State::ready) return;
  if (notice.type < Notice::Type::open || notice.type > Notice::Type::declined)
    return abort({FI_EIO, "the peer sent a notice of an unknown type"});
  ++activity_;
  if (notice.type == Notice::Type::open) ++peer_generation_;
  RmaChannel* channel = rma_channel();
  channel != nullptr ? channel->on_notice(notice) : send_answer({Notice::Type::declined});
}

// While the device is at work, a nudge would only wait behind that.
bool Link::nudge() noexcept {
  return last_signalled_ <= completed_ && send_notice({Notice::Type::nudge}, true);
}

// For a peer that we are waiting for: if it is silent, makes its device answer.
void Link::check_liveness(Nanos time, bool awaited) noexcept {
  if (!awaited || state != State::ready || time < deadline_) return;
  deadline_ = time + kProbeInterval;
  // A request in flight is already being retried by the device.
  if (!std::exchange(heard_from_, false) && last_signalled_ <= completed_) post_marker();
}

// The goodbye is an empty send, which no packet can be.
bool Link::say_goodbye() noexcept {
  // The requester may hold the link to be up already, and would take its end for our death.
  if (state == State::connecting && phase_ == Phase::accepted) return false;
  if (state != State::ready || has_said_goodbye_ || fate == Fate::closed) return true;
  if (!has_room() || !waiting_.empty()) {
    settle();
    return false;
  }
  WorkRequest request;
  request.work.opcode = IBV_WR_SEND;
  submit(request, true);
  return has_said_goodbye_ = true;
}

void Link::abort(Error cause) noexcept {
  aborted_ = true;
  transport_.close(*this, std::move(cause));
}

void Link::on_device_event(ibv_event_type event) noexcept {
  // This one follows any error, and a completion will give the cause.
  if (event == IBV_EVENT_QP_LAST_WQE_REACHED) {
    receives_ended_ = true;
    if (state == State::ready) post_marker();
    return;
  }
  transport_.close(*this,
                   Error::formatted(FI_EIO, "the device reported: %s", ibv_event_type_str(event)));
}

std::string Link::reason() const {
  return why_chosen + "; through " + transport_.device_.port().text();
}

}  // namespace keel::verbs

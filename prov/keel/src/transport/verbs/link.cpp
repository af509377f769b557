#include "transport/verbs/link.h"

#include <cstring>

#include "base/assert.h"
#include "transport/verbs/region_key.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr uint32_t kLongestSignalInterval = 24;
constexpr Nanos kUnansweredNudgeInterval = kSecond;
// 0.64 ms between tries of a notice that finds no buffer; the connection manager's choice is 655
// ms.
constexpr uint8_t kReceiverNotReadyTimer = 12;
constexpr Nanos kProbeInterval = kSecond;

// In a RemoteBuffer's key, above the rkey: it is a window's, which its user must invalidate.
constexpr uint64_t kWindowKey = uint64_t{1} << 32;

}  // namespace

Link::Link(Transport& transport, const Address& peer, Stats& stats)
    : keel::Link(peer, stats.verbs_eager_bytes, stats.verbs_pipelined_bytes),
      transport_(transport) {
  caps.direct_read = caps.can_suspend = true;
}

// The queue pair has stopped by now, so nothing touches the memory that is released here.
Link::~Link() {
  rma_.reset();
  retire_through(posted_, false);
  for (const WorkRequest& request : waiting_) transport_.device_.end_lease(request.aftermath.lease);
  while (!grants_.empty()) end_grant(grants_.front());
  while (!undelivered_.empty()) inbox_->recycle(undelivered_.front(), true);
  destroy_queue_pair();
  if (completion_queue_ != nullptr) transport_.queues_->release_completion_queue(completion_queue_);
}

void Link::open_queue_pair() {
  if (queue_pair_) return;
  if (!make_waiting_room(0)) throw std::bad_alloc();
  try {
    create_queue_pair();
  } catch (const Error& error) {
    if (error.code() == FI_ENOMEM) transport_.budget_.note_shortage();
    throw;
  }
}

// If there is room, the old one lives until the new one exists, so that their numbers differ.
void Link::replace_queue_pair() {
  QueuePair old = std::move(queue_pair_);
  if (old) transport_.by_number_.erase(old->qp_num);
  if (inbox_) inbox_->detach();
  try {
    if (old) return create_queue_pair();
  } catch (const Error&) {
    old.reset();
  }
  open_queue_pair();
}

void Link::destroy_queue_pair() noexcept {
  if (queue_pair_) transport_.by_number_.erase(queue_pair_->qp_num);
  queue_pair_.reset();
  if (inbox_) inbox_->detach();
}

void Link::create_queue_pair() {
  Queues& queues = transport_.open_queues();
  if (completion_queue_ == nullptr) completion_queue_ = queues.claim_completion_queue();
  if (!inbox_) inbox_.emplace(queues.receives());
  depth_ = queues.send_depth();
  signal_interval_ = std::min(kLongestSignalInterval, depth_ / 2);
  QueuePairShape shape{completion_queue_, queues.receives().shared_queue(), depth_,
                       inbox_->own_depth(), Transport::kLargestInline};
  QueuePair made = transport_.budget_.create(shape);
  inline_limit_ = shape.inline_limit;
  transport_.by_number_[made->qp_num] = this;
  queue_pair_ = std::move(made);
}

// The connection manager supplies the path, MTU, GID and sequence numbers.
void Link::enable(ibv_qp& queue_pair, const std::function<void(ibv_qp_attr&)>& adjust) {
  const ibv_device_attr& limits = transport_.device_.limits();
  const Settings& settings = transport_.context_.settings;
  for (const ibv_qp_state next : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr wanted{};
    wanted.qp_state = next;
    int mask = 0;
    if (cards_) {
      mask = attributes_by_cards(wanted);
    } else {
      checked(rdma_init_qp_attr(id_.get(), &wanted, &mask), "get queue pair attributes");
    }
    wanted.ah_attr.sl = settings.service_level.value_or(wanted.ah_attr.sl);
    wanted.ah_attr.grh.traffic_class =
        settings.traffic_class.value_or(wanted.ah_attr.grh.traffic_class);
    wanted.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    wanted.min_rnr_timer = kReceiverNotReadyTimer;
    wanted.timeout = Transport::kAckTimeout;
    wanted.max_dest_rd_atomic =
        static_cast<uint8_t>(std::min<int>(wanted.max_dest_rd_atomic, limits.max_qp_rd_atom));
    wanted.max_rd_atomic =
        static_cast<uint8_t>(std::min<int>(wanted.max_rd_atomic, limits.max_qp_init_rd_atom));
    adjust(wanted);
    require_success(ibv_modify_qp(&queue_pair, &wanted, mask), "enable a queue pair");
    if (next == IBV_QPS_INIT && &queue_pair == queue_pair_.get()) inbox_->attach(queue_pair);
  }
}

std::byte* Link::reserve(size_t size) noexcept {
  if (state != State::ready || !has_room() || !waiting_.empty()) return nullptr;
  if (credits_ == 0) [[unlikely]] {
    transport_.context_.stats.verbs_credit_waits += std::exchange(lacks_credit_, true) ? 0 : 1;
    return nullptr;
  }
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
                         posted_ - last_signalled_ + 1 >= signal_interval_;
  std::memcpy(reserved_.data, &header, sizeof header);

  WorkRequest request;
  request.work.opcode = IBV_WR_SEND;
  if (shuts_window) {
    request.work.opcode = IBV_WR_SEND_WITH_INV;
    request.work.invalidate_rkey = static_cast<uint32_t>(returned);
  } else if (const uint32_t owed = inbox_->window.owed(); owed != 0) {
    request.work.opcode = IBV_WR_SEND_WITH_IMM;
    request.work.imm_data = Notice{Notice::Type::credit, owed}.immediate();
    inbox_->window.repaid(owed);
  }
  --credits_;
  ++traffic_;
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
  if (posted_ - last_signalled_ >= signal_interval_) work.send_flags |= IBV_SEND_SIGNALED;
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
  if (posted_ - completed_ == depth_) return;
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
  ++traffic_;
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
  ++traffic_;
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
  if (state != State::ready) return;
  switch (notice.type) {
    case Notice::Type::nudge:
      owes_answer_ = true;
      return;
    case Notice::Type::credit:
      return on_credit(notice.value);
    case Notice::Type::recall:
      return on_recall();
    case Notice::Type::surrender:
      if (!inbox_->can_shrink()) return;
      if (inbox_->window.surrendered(notice.value)) return inbox_->shrink();
      return abort({FI_EIO, "the peer gave back more credit than it had"});
    case Notice::Type::open:
      ++peer_generation_;
      [[fallthrough]];
    case Notice::Type::opened:
    case Notice::Type::declined:
      ++activity_;
      if (RmaChannel* channel = rma_channel()) return channel->on_notice(notice);
      return send_answer({Notice::Type::declined});
  }
  abort({FI_EIO, "the peer sent a notice of an unknown type"});
}

// The bare answer to a nudge is no activity, or the two would keep each other at it.
void Link::on_credit(uint32_t count) noexcept {
  if (count > kLargestWindow - credits_) return abort({FI_EIO, "the peer gave too much credit"});
  if (count == 0) return;
  credits_ += count;
  lacks_credit_ = false;
  ++activity_;
}

void Link::on_recall() noexcept {
  if (credits_ > kLeastWindow &&
      send_notice({Notice::Type::surrender, credits_ - kLeastWindow}, false))
    credits_ = kLeastWindow;
}

void Link::recall_credit() noexcept {
  if (state != State::ready || !inbox_->can_shrink()) return;
  inbox_->shrink();
  if (inbox_->can_shrink() && !was_recalled_)
    was_recalled_ = send_notice({Notice::Type::recall}, false);
}

bool Link::replenish() noexcept {
  if (!inbox_->refill(state != State::closing)) return false;
  Window& window = inbox_->window;
  if (state != State::ready || has_said_goodbye_ || !(window.is_due() || owes_answer_)) return true;
  const uint32_t owed = window.owed();
  if (!send_notice({Notice::Type::credit, owed}, false)) return false;
  window.repaid(owed);
  owes_answer_ = false;
  return true;
}

// While the device is at work, a nudge would only wait behind that.
bool Link::nudge() noexcept {
  if (last_signalled_ > completed_ || (next_nudge_ != 0 && coarse_now() < next_nudge_) ||
      !send_notice({Notice::Type::nudge}, true))
    return false;
  next_nudge_ = coarse_now() + kUnansweredNudgeInterval;
  return true;
}

// For a peer that we are waiting for: if it is silent, makes its device answer.
void Link::check_liveness(Nanos time, bool awaited) noexcept {
  // Without the connection manager, nothing else says that the peer has closed its end.
  if (!(awaited || (cards_ && is_retiring)) || state != State::ready || time < deadline_) return;
  deadline_ = time + kProbeInterval;
  // A request in flight is already being retried by the device.
  if (!std::exchange(heard_from_, false) && last_signalled_ <= completed_) post_marker();
}

// The goodbye is an empty send, which no packet can be.
bool Link::say_goodbye() noexcept {
  // The requester may hold the link to be up already, and would take its end for our death.
  if (state == State::connecting && phase_ == Phase::accepted && !cards_) return false;
  if (state != State::ready || has_said_goodbye_ || fate == Fate::closed) return true;
  // The peer may close its end at once, and RMA keeps no order with this.
  if (!has_room() || !waiting_.empty() || (rma_ && !rma_->is_idle())) {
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
  const Device& device = transport_.device_;
  return format(
      "%s; through %s%s, with %u bytes inline, %smemory windows, %s receive queue and up to %zu "
      "queue pairs",
      why_chosen.c_str(), device.port().text().c_str(), cards_ ? " by LID" : "", inline_limit_,
      device.has_windows() ? "" : "no ", device.has_shared_queues() ? "a shared" : "its own",
      transport_.budget_.planned());
}

}  // namespace keel::verbs

// Packets, keys and transfers. link_setup.cpp has the queue pair, and link_notices.cpp the notices.
#include "transport/verbs/link.h"

#include <cstring>

#include "base/assert.h"
#include "transport/verbs/region_key.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr Nanos kProbeInterval = kSecond;

// In a RemoteBuffer's key, above the rkey: it is a window's, which its user must invalidate.
constexpr uint64_t kWindowKey = uint64_t{1} << 32;

}  // namespace

Link::Link(Transport& transport, const Address& peer, Stats& stats)
    : keel::Link(peer, stats.verbs_eager_bytes, stats.verbs_pipelined_bytes),
      transport_(transport),
      stats_(stats) {
  caps.direct_read = caps.can_break = caps.keeps_pages = true;
  direct = this;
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

std::byte* Link::reserve(size_t size) noexcept {
  // Packets that were held back in the batch may take up the very room that this packet waits for.
  const auto refuse = [this] {
    transport_.flush_batch();
    return nullptr;
  };
  if (!can_send()) return refuse();
  if (credits_ == 0) [[unlikely]] {
    stats_.verbs_credit_waits += std::exchange(lacks_credit_, true) ? 0 : 1;
    return refuse();
  }
  std::byte* staging = transport_.stage_for(*this);
  if (sizeof(PacketHeader) + size <= inline_limit_) {
    reserved_ = {staging, 0};
  } else {
    reserved_ = transport_.queues_->next_send_buffer(buffers_held_);
    if (reserved_.data == nullptr) return refuse();
  }
  return reserved_.data + sizeof(PacketHeader);
}

void Link::commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept {
  const auto length = static_cast<uint32_t>(sizeof header + size);
  const bool is_inline = length <= inline_limit_;
  // An unsignalled send would keep its buffer until the connection's next traffic. And where a bind
  // must wait for an empty send queue, only a completion shows that the queue is empty.
  const uint64_t returned = std::exchange(returned_key_, 0);
  const bool shuts_window = (returned & kWindowKey) != 0;
  const bool clears_way =
      (std::exchange(has_just_bound_, false) || shuts_window) && transport_.device_.repeats_binds();
  const bool is_signalled = !is_inline || clears_way || urgency == Urgency::confirm;
  std::memcpy(reserved_.data, &header, sizeof header);

  make_send(
      transport_.add_to_batch({reinterpret_cast<uintptr_t>(reserved_.data), length, reserved_.key}),
      (is_inline ? IBV_SEND_INLINE : 0) | (is_signalled ? IBV_SEND_SIGNALED : 0),
      shuts_window ? std::optional(static_cast<uint32_t>(returned)) : std::nullopt);
  if (!is_inline) {
    buffers_[posted_ % kSlots] = transport_.queues_->take_send_buffer();
    ++buffers_held_;
  }
  if (urgency == Urgency::more) {
    transport_.context_.owner.holds_back(*this);
  } else {
    transport_.flush_batch();
  }
}

[[gnu::flatten]] uint64_t Link::send_whole(const PacketHeader* packet, size_t size) noexcept {
  const auto length = static_cast<uint32_t>(sizeof *packet + size);
  if (length > inline_limit_ || credits_ == 0 || (returned_key_ | transport_.batch_size_) != 0 ||
      has_just_bound_ || !can_send()) [[unlikely]]
    return 0;
  ibv_send_wr& work = transport_.lone_send_;
  transport_.lone_piece_.addr = reinterpret_cast<uintptr_t>(packet);
  transport_.lone_piece_.length = length;
  make_send(work, IBV_SEND_INLINE, {});
  post_chain(work, 1);
  return posted_;
}

void Link::make_send(ibv_send_wr& work, unsigned flags, std::optional<uint32_t> window_to_shut) {
  work.opcode = IBV_WR_SEND;
  if (window_to_shut) {
    work.opcode = IBV_WR_SEND_WITH_INV;
    work.invalidate_rkey = *window_to_shut;
  } else if (const uint32_t owed = inbox_->window.owed(); owed != 0) {
    work.opcode = IBV_WR_SEND_WITH_IMM;
    work.imm_data = Notice{Notice::Type::credit, owed}.immediate();
    inbox_->window.repaid(owed);
  }
  --credits_;
  ++traffic_;
  ++stats_.verbs_sends;
  if ((flags & IBV_SEND_INLINE) != 0) ++stats_.verbs_inline_sends;
  if (number(work, flags)) ++stats_.verbs_signalled_sends;
}

// Gives `work` the next id and its flags. Returns whether the request is signalled.
bool Link::number(ibv_send_wr& work, unsigned flags) {
  work.wr_id = ++posted_;
  work.send_flags = flags;
  if ((flags & IBV_SEND_SIGNALED) == 0 && posted_ - last_signalled_ < signal_interval_)
    return false;
  work.send_flags |= IBV_SEND_SIGNALED;
  last_signalled_ = posted_;
  return true;
}

void Link::post_chain(ibv_send_wr& first, size_t count) {
  stats_.verbs_work_requests += count;
  ++stats_.verbs_post_calls;
  ibv_send_wr* rejected;
  if (const int failure = ibv_post_send(queue_pair_.get(), &first, &rejected)) [[unlikely]]
    cannot_post(failure);
}

void Link::cannot_post(int failure) {
  transport_.close(*this, system_error("post to the send queue", std::abs(failure)));
}

void Link::post(const WorkRequest& request) {
  transport_.stage_for(*this);
  transport_.batch_[transport_.batch_size_] = request.work;
  number(transport_.add_to_batch(request.piece), request.work.send_flags);
  if (aftermaths_) aftermaths_[posted_ % kSlots] = request.aftermath;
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
    confirm_arrival();
    return;
  }
  post(marked);
  if (signalled) transport_.flush_batch();
}

// An empty write needs no key, no receive buffer and no help from the peer's process, and its
// completion covers everything before it.
Link::WorkRequest Link::marker(const OnCompletion& aftermath) {
  WorkRequest request;
  request.work.opcode = IBV_WR_RDMA_WRITE;
  request.work.send_flags = IBV_SEND_SIGNALED;
  request.aftermath = aftermath;
  return request;
}

// `has_room` keeps one slot of the send queue free for a marker.
void Link::post_marker() {
  if (posted_ - completed_ == depth_) return;
  post(marker({}));
  transport_.flush_batch();
}

bool Link::confirm_arrival() noexcept {
  if (state != State::ready || is_idle()) return true;
  if (posted_ != completed_ && last_signalled_ != posted_) post_marker();
  return false;
}

void Link::retire_through(uint64_t id, bool succeeded) {
  while (completed_ < std::min(id, posted_)) {
    const size_t slot = ++completed_ % kSlots;
    if (buffers_[slot].data != nullptr) {
      transport_.queues_->give_back(std::exchange(buffers_[slot], {}));
      --buffers_held_;
    }
    if (!aftermaths_) continue;
    const OnCompletion aftermath = std::exchange(aftermaths_[slot], {});
    if (aftermath.lease) transport_.device_.end_lease(aftermath.lease);
    if (aftermath.finished != nullptr && succeeded && !is_aborted) finish_transfer(aftermath);
  }
  for (; state == State::ready && !waiting_.empty() && may_post(waiting_.front());
       waiting_.pop_front())
    post(waiting_.front());
  if (!waiting_.empty()) confirm_arrival();
}

RemoteKey Link::make_rkey(LocalBuffer buffer, Access access) noexcept {
  Device& device = transport_.device_;
  if (state != State::ready || buffer.size > device.largest_rkey() || !make_waiting_room(1))
    return {};
  const bool writes = access == Access::write;
  const Lease lease = device.lease(
      buffer, writes ? memory::kLocalWrite | memory::kRemoteWrite : memory::kRemoteRead);
  if (!lease) return {};
  auto* grant =
      new (std::nothrow) KeyGrant{lease, nullptr, 0, false, device.time_for(buffer.size), {}};
  if (grant == nullptr) {
    device.end_lease(lease);
    return {};
  }
  grants_.push_back(*grant);
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  // A rail has no packets, which would order a window's bind before its use, and invalidate the
  // window afterwards.
  const unsigned rights = lease.rights();
  if (!device.has_windows() || (rights & memory::kLocalWrite) == 0 || rail != 0 ||
      (!writes && (rights & kLentKey) != 0 && device.lends_keys()))
    return {{address, lease.region().rkey}, grant};

  // The window gives this peer these bytes for this transfer, whatever else the registration
  // covers and however long it is kept.
  grant->window = transport_.take_window();
  if (!grant->window) {
    end_grant(*grant);
    return {};
  }
  // The window keeps its old key meanwhile: drivers read the old key when the request is posted.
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

bool Link::uses_region(memory::Desc desc) const noexcept {
  return std::ranges::any_of(grants_, [&](const KeyGrant& grant) {
    return grant.lease.pinned.pin != nullptr && grant.lease.pinned.pin->desc == desc;
  });
}

void Link::distrust(LocalBuffer buffer) noexcept {
  transport_.device_.regions().invalidate(buffer.range());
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
  return start_transfer(Access::read, to, from, request);
}

Direct Link::write(LocalBuffer from, RemoteBuffer to, void* request) noexcept {
  return start_transfer(Access::write, from, to, request);
}

Direct Link::start_transfer(Access access, LocalBuffer local, RemoteBuffer remote_buffer,
                            void* finished) {
  const bool reads = access == Access::read;
  Device& device = transport_.device_;
  if (state != State::ready || !make_waiting_room(device.count_pieces(access, local.size) + 1))
    return Direct::refused;
  if (!aftermaths_) aftermaths_.reset(new (std::nothrow) OnCompletion[kSlots]);
  if (!aftermaths_) return Direct::refused;
  const Lease lease = device.lease(local, reads ? memory::kLocalWrite : memory::kLocalRead);
  if (!lease) return Direct::refused;
  OnCompletion aftermath{lease, finished, {}};
  // Exposed memory cannot take a canary. A marker behind the read succeeds only if the read did.
  const bool needs_marker = reads && device.may_cut_reads_short() && local.is_exposed;
  if (reads && device.may_cut_reads_short() && !needs_marker)
    aftermath.canary = {{local.data, local.size}, finished};
  for (size_t done = 0; done < local.size;) {
    const size_t size = device.next_piece(access, local.size - done);
    WorkRequest request;
    request.work.opcode = reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    request.work.wr.rdma = {remote_buffer.address + done, static_cast<uint32_t>(remote_buffer.key)};
    request.piece = {local.range().start + done, static_cast<uint32_t>(size), lease.region().lkey};
    done += size;
    if (done == local.size && !needs_marker) request.aftermath = aftermath;
    submit(request, true);
  }
  if (needs_marker) submit(marker(aftermath), true);
  ++traffic_;
  Stats& stats = transport_.context_.stats;
  (reads ? stats.verbs_rdma_read_bytes : stats.verbs_rdma_write_bytes) += local.size;
  return Direct::started;
}

// Once the endpoint is closing, the application may have freed the memory that has the canary.
void Link::finish_transfer(const OnCompletion& aftermath) {
  LinkOwner& owner = transport_.context_.owner;
  if (!aftermath.canary || owner.is_closing() || !aftermath.canary.take_back(aftermath.finished)) {
    ++activity_;
    owner.direct_finished(*this, aftermath.finished);
  } else if (state == State::ready && make_waiting_room(1)) {
    submit(marker({{}, aftermath.finished, {}}), true);
  } else {
    transport_.close(*this, {FI_EIO, "soft RoCE may have ended a read early"});
  }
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

// For a peer that we are waiting for: if it is silent, makes its device answer.
void Link::check_liveness(Nanos time, bool awaited) noexcept {
  if (!awaited || !is_up() || time < deadline_) return;
  deadline_ = time + kProbeInterval;
  // A request in flight is already being retried by the device.
  if (!std::exchange(heard_from_, false) && last_signalled_ <= completed_) post_marker();
}

// The goodbye is an empty send, which no packet can be.
bool Link::say_goodbye() noexcept {
  // The requester may hold the link to be up already, and would take its end for our death.
  if (state == State::connecting && (is_up() || (phase_ == Phase::accepted && !infos_)))
    return false;
  if (state != State::ready || has_said_goodbye_ || fate == Fate::closed) return true;
  // The peer may close its end at once, and RMA keeps no order with the goodbye.
  if (!has_room() || !waiting_.empty() || (rma_ && !rma_->is_idle())) {
    confirm_arrival();
    return false;
  }
  WorkRequest request;
  request.work.opcode = IBV_WR_SEND;
  submit(request, true);
  return has_said_goodbye_ = true;
}

void Link::abort(Error cause) noexcept {
  is_aborted = true;
  if (fate == Fate::cut_off) fate = Fate::failed;
  transport_.close(*this, std::move(cause));
}

void Link::cut(Error cause) noexcept {
  if (state != State::closing && fate != Fate::closed) fate = Fate::cut_off;
  transport_.close(*this, std::move(cause));
}

// A marker completes only if the peer's queue pair itself acknowledges it.
bool Link::probe() noexcept {
  if (is_up() && last_signalled_ <= completed_) post_marker();
  return true;
}

void Link::on_device_event(ibv_event_type event) noexcept {
  // This event follows any error, and a completion will give the cause.
  if (event == IBV_EVENT_QP_LAST_WQE_REACHED) {
    receives_ended_ = true;
    if (is_up()) post_marker();
    return;
  }
  transport_.close(*this,
                   Error::formatted(FI_EIO, "the device reported: %s", ibv_event_type_str(event)));
}

LinkHealth Link::health() const {
  return {FI_KEEL_PATH_VERBS, transport_.device_.port().ip, remote.ip};
}

std::string Link::route() const {
  return "from " + transport_.device_.port().text() + " to " + remote.ip.text();
}

std::string Link::reason() const {
  const Device& device = transport_.device_;
  return format(
      "%s; through %s%s, with %s%u bytes inline, %smemory windows, %s receive queue and up to %zu "
      "queue pairs",
      why_chosen.c_str(), device.port().text().c_str(),
      infos_ ? format(" by LID in the partition 0x%04x", infos_->front().partition).c_str() : "",
      device.abilities().wakes_selectively ? "" : "a wake-up for any message, ", inline_limit_,
      device.has_windows() ? "" : "no ", device.has_shared_queues() ? "a shared" : "its own",
      transport_.budget_.planned());
}

}  // namespace keel::verbs

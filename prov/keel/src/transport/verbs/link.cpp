#include "transport/verbs/link.h"

#include <cstring>

#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

// Small sends are signalled only to free their slots in the queue.
constexpr uint64_t kSignalInterval = 24;
// 0.64 ms between tries at a receiver with no buffer; the connection manager's choice is 655 ms.
constexpr uint8_t kReceiverNotReadyTimer = 12;

ibv_mr& region_of(const memory::Registration& registration) {
  return *static_cast<ibv_mr*>(registration.handle());
}

}  // namespace

Link::Link(Transport& transport, const Address& peer)
    : keel::Link(Kind::verbs, peer), transport_(transport) {}

// The queue pair has stopped by now, so nothing touches the memory that is released here.
Link::~Link() {
  retire_through(posted_, false);
  for (const Request& request : waiting_)
    if (request.aftermath.registration != nullptr)
      transport_.device_.cache().release(*request.aftermath.registration);
  while (!keyed_.empty()) end_keyed(keyed_.front(), false);
  queue_pair_.reset();
  if (completion_queue_ != nullptr) transport_.queues_->release_completion_queue(completion_queue_);
}

// A real device's queues count against the memlock limit, which idle registrations may be using.
void Link::open_queue_pair() {
  if (queue_pair_) return;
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
    shape.qp_context = static_cast<EventTarget*>(this);
    shape.send_cq = shape.recv_cq = completion_queue_;
    shape.srq = queues.receive_queue();
    shape.cap = {kSendQueueDepth, 0, 1, 0, wanted};
    shape.qp_type = IBV_QPT_RC;
    queue_pair_.reset(ibv_create_qp(transport_.device_.protection_domain(), &shape));
    inline_limit_ = wanted;
    if (queue_pair_) break;
  }
  if (!queue_pair_) throw system_error("create a queue pair");
  transport_.by_number_[queue_pair_->qp_num] = this;
}

// The connection manager supplies the path, MTU, GID and sequence numbers.
void Link::enable_queue_pair() {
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
    require_success(ibv_modify_qp(queue_pair_.get(), &wanted, mask), "enable a queue pair");
  }
}

std::byte* Link::reserve(size_t size) {
  if (state != State::ready || !has_room() || !waiting_.empty()) return nullptr;
  std::byte* staging = transport_.stage_for(*this);
  if (sizeof(PacketHeader) + size <= inline_limit_) {
    reserved_ = {staging, 0};
  } else {
    reserved_ = transport_.queues_->take_send_buffer(buffers_held_);
    if (reserved_.data == nullptr) return nullptr;
    ++buffers_held_;
  }
  return reserved_.data + sizeof(PacketHeader);
}

void Link::commit(const PacketHeader& header, size_t size, Urgency urgency) {
  const auto length = static_cast<uint32_t>(sizeof header + size);
  const bool is_inline = length <= inline_limit_;
  // An unsignalled send would keep its buffer until the connection's next traffic.
  const bool signalled =
      !is_inline || urgency == Urgency::confirm || posted_ - last_signalled_ + 1 >= kSignalInterval;
  std::memcpy(reserved_.data, &header, sizeof header);

  Request request;
  request.work.opcode = IBV_WR_SEND;
  request.work.send_flags = (is_inline ? IBV_SEND_INLINE : 0) | (signalled ? IBV_SEND_SIGNALED : 0);
  request.piece = {reinterpret_cast<uintptr_t>(reserved_.data), length, reserved_.key};
  if (!is_inline) request.aftermath.buffer = reserved_;
  post(request);
  if (urgency != Urgency::more) transport_.flush_batch();

  Stats& stats = transport_.context_.stats;
  ++stats.verbs_sends;
  stats.verbs_inline_sends += is_inline ? 1 : 0;
  stats.verbs_signalled_sends += signalled ? 1 : 0;
}

void Link::post(const Request& request) {
  transport_.stage_for(*this);
  aftermaths_[++posted_ % std::size(aftermaths_)] = request.aftermath;
  ibv_send_wr& work = transport_.add_to_batch(request.work, request.piece);
  work.wr_id = posted_;
  if (posted_ - last_signalled_ >= kSignalInterval) work.send_flags |= IBV_SEND_SIGNALED;
  if ((work.send_flags & IBV_SEND_SIGNALED) != 0) last_signalled_ = posted_;
}

bool Link::may_post(const Request& request) const {
  const bool must_lead =
      request.work.opcode == IBV_WR_BIND_MW && transport_.device_.repeats_binds();
  return must_lead ? posted_ == completed_ : has_room();
}

// Unsignalled requests stay in the batch: a packet always follows them.
void Link::submit(const Request& request, bool signalled) {
  Request marked = request;
  if (signalled) marked.work.send_flags |= IBV_SEND_SIGNALED;
  if (!waiting_.empty() || !may_post(marked)) {
    waiting_.push_back(marked);
    return void(settle());
  }
  post(marked);
  if (signalled) transport_.flush_batch();
}

// An empty write needs no key, no receive buffer and no help from the peer's process, and its
// completion covers everything before it. One slot of the queue is kept for it.
void Link::post_marker() {
  if (posted_ - completed_ == kSendQueueDepth) return;
  Request request;
  request.work.opcode = IBV_WR_RDMA_WRITE;
  request.work.send_flags = IBV_SEND_SIGNALED;
  post(request);
  transport_.flush_batch();
}

bool Link::settle() {
  if (state != State::ready || posted_ == completed_) return true;
  if (last_signalled_ != posted_) post_marker();
  return false;
}

void Link::retire_through(uint64_t id, bool succeeded) {
  while (completed_ < std::min(id, posted_)) {
    const Aftermath aftermath = aftermaths_[++completed_ % std::size(aftermaths_)];
    if (aftermath.buffer.data != nullptr) {
      transport_.queues_->give_back(aftermath.buffer);
      --buffers_held_;
    }
    if (aftermath.registration != nullptr)
      transport_.device_.cache().release(*aftermath.registration);
    if (aftermath.keyed != nullptr) end_keyed(*aftermath.keyed, succeeded);
    if (aftermath.transfer != nullptr && succeeded && !aborted_)
      transport_.context_.owner.direct_finished(aftermath.transfer);
  }
  for (; state == State::ready && !waiting_.empty() && may_post(waiting_.front());
       waiting_.pop_front())
    post(waiting_.front());
  if (!waiting_.empty()) settle();
}

RemoteKey Link::make_rkey(std::byte* data, size_t size, Access access) {
  Device& device = transport_.device_;
  if (state != State::ready || size > device.largest_rkey()) return {};
  const bool writes = access == Access::write;
  memory::Registration* registration = device.cache().acquire(
      Range::of(data, size),
      writes ? memory::kLocalWrite | memory::kRemoteWrite : memory::kRemoteRead);
  if (registration == nullptr) return {};
  auto* keyed = new KeyedRegistration{registration, nullptr, 0, {}};
  keyed_.push_back(*keyed);
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (!device.uses_windows(*registration)) return {{address, region_of(*registration).rkey}, keyed};

  // The window gives this peer these bytes for this transfer, whatever else the registration
  // covers and however long the cache keeps it.
  keyed->window = transport_.take_window();
  if (!keyed->window) return end_keyed(*keyed, false), RemoteKey{};
  // The window keeps its old key meanwhile: drivers read that when the request is posted.
  keyed->key = ibv_inc_rkey(keyed->window->rkey);
  Request request;
  request.work.opcode = IBV_WR_BIND_MW;
  request.work.bind_mw = {
      keyed->window.get(),
      keyed->key,
      {&region_of(*registration), address, size,
       static_cast<unsigned>(writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ)}};
  submit(request, false);
  ++transport_.context_.stats.verbs_window_binds;
  return {{address, keyed->key}, keyed};
}

void Link::release_rkey(const RemoteKey& rkey) {
  auto& keyed = *static_cast<KeyedRegistration*>(rkey.handle);
  if (!keyed.window) return end_keyed(keyed, false);
  if (state != State::ready) return;
  Request request;
  request.work.opcode = IBV_WR_LOCAL_INV;
  request.work.invalidate_rkey = keyed.key;
  request.aftermath.keyed = &keyed;
  submit(request, true);
}

void Link::end_keyed(KeyedRegistration& keyed, bool window_is_free) {
  if (keyed.window && window_is_free) {
    keyed.window->rkey = keyed.key;
    transport_.free_windows_.push_back(std::move(keyed.window));
  }
  // A registration cannot end while a window is bound to it.
  keyed.window.reset();
  transport_.device_.cache().release(*keyed.registration);
  delete &keyed;
}

Direct Link::read(std::byte* to, size_t size, RemoteBuffer from, void* transfer) {
  return start_transfer(IBV_WR_RDMA_READ, Range::of(to, size), from, transfer);
}

Direct Link::write(const std::byte* from, size_t size, RemoteBuffer to, void* transfer) {
  return start_transfer(IBV_WR_RDMA_WRITE, Range::of(from, size), to, transfer);
}

Direct Link::start_transfer(ibv_wr_opcode opcode, Range local, RemoteBuffer remote_buffer,
                            void* transfer) {
  if (state != State::ready) return Direct::refused;
  const bool reads = opcode == IBV_WR_RDMA_READ;
  Device& device = transport_.device_;
  memory::Registration* registration =
      device.cache().acquire(local, reads ? memory::kLocalWrite : memory::kLocalRead);
  if (registration == nullptr) return Direct::refused;

  for (size_t done = 0; done < local.size();) {
    const size_t size = std::min(local.size() - done, device.largest_transfer());
    Request request;
    request.work.opcode = opcode;
    request.work.wr.rdma = {remote_buffer.address + done, static_cast<uint32_t>(remote_buffer.key)};
    request.piece = {local.start + done, static_cast<uint32_t>(size),
                     region_of(*registration).lkey};
    done += size;
    if (done == local.size()) request.aftermath = {{}, registration, transfer, nullptr};
    submit(request, true);
  }
  Stats& stats = transport_.context_.stats;
  (reads ? stats.verbs_rdma_read_bytes : stats.verbs_rdma_write_bytes) += local.size();
  return Direct::started;
}

void Link::abort(Error cause) {
  aborted_ = true;
  transport_.close(*this, std::move(cause));
}

void Link::on_device_event(ibv_event_type event) {
  // This one follows any error, and a completion will give the cause.
  if (event == IBV_EVENT_QP_LAST_WQE_REACHED) {
    receives_ended_ = true;
    if (state == State::ready) post_marker();
    return;
  }
  transport_.close(*this, {FI_EIO, format("the device reported: %s", ibv_event_type_str(event))});
}

std::string Link::reason() const {
  return why_not_local + "; through " + transport_.device_.port().text();
}

}  // namespace keel::verbs

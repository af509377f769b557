#include "transport/verbs/rma_channel.h"

#include "base/log.h"
#include "memory/memcheck.h"
#include "transport/verbs/region_key.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

// With the device's own fields, this makes a request of 64 bytes on common hardware.
constexpr uint32_t kWantedInline = 28;
// How long the channel stays closed after a shortage or a refusal to open.
constexpr Nanos kShortPause = kSecond;
// How long the channel stays closed after the peer's end has been silent.
constexpr Nanos kLongPause = 60 * kSecond;
// A device may give a new queue pair an old one's number, so each pair starts its sequence numbers
// far from the previous pair's.
constexpr uint32_t kSequenceStride = 0x3779b1;

bool is_refusal(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR;
}

// Returns zeroed attributes, as of an unused queue pair, if the device will not say.
ibv_qp_attr query(ibv_qp& queue_pair) {
  ibv_qp_attr found{};
  ibv_qp_init_attr shape{};
  return ibv_query_qp(&queue_pair, &found, IBV_QP_STATE | IBV_QP_RQ_PSN, &shape) == 0
             ? found
             : ibv_qp_attr{};
}

}  // namespace

RmaChannel::~RmaChannel() {
  if (is_early) --transport_.early_channels_;
  close(0);
  // The queue pair has gone, so nothing touches the memory that is released here.
  while (!is_idle()) retire(operation_at(++completed_));
}

bool RmaChannel::is_paused() const {
  return state_ == State::closed && transport_.context_.clock.coarse_now() < next_try_;
}

uint32_t RmaChannel::depth() const { return std::min(kDeepest, transport_.queues_->send_depth()); }

// No message is sent to this queue pair, so its own receive queue, if it must have one, stays
// empty.
QueuePair RmaChannel::create_queue_pair(ibv_cq* completions, uint32_t depth,
                                        uint32_t& inline_limit) const {
  if (!transport_.budget_.has_plenty())
    throw Error(FI_ENOMEM, "half of the budget of queue pairs (FI_KEEL_MAX_QPS) is in use");
  QueuePairShape shape{completions, transport_.queues_->receives().shared_queue(), depth, 1,
                       inline_limit};
  QueuePair made = transport_.budget_.create(shape);
  inline_limit = shape.inline_limit;
  return made;
}

// The queue pair takes the link's own path.
void RmaChannel::connect(ibv_qp& own, uint32_t other, uint32_t generation, bool is_target) {
  link_.enable(own, [&](ibv_qp_attr& wanted) {
    wanted.dest_qp_num = other;
    wanted.rq_psn = (wanted.rq_psn + generation * kSequenceStride) & RmaPosition::kSequenceMask;
    wanted.sq_psn = (wanted.sq_psn + generation * kSequenceStride) & RmaPosition::kSequenceMask;
    if (!is_target) wanted.qp_access_flags = 0;
    if (is_target && wanted.qp_state == IBV_QPS_RTR) peer_start_ = {other, wanted.rq_psn};
    if (!is_target && wanted.qp_state == IBV_QPS_RTR) mtu_ = 128U << wanted.path_mtu;
    if (!is_target && wanted.qp_state == IBV_QPS_RTS) own_start_ = {own.qp_num, wanted.sq_psn};
  });
}

void RmaChannel::open() noexcept {
  try {
    if (!operations_) operations_ = std::make_unique<Operation[]>(kDeepest + 1);
    completion_queue_ = transport_.queues_->claim_completion_queue();
    inline_limit_ = kWantedInline;
    initiator_ = create_queue_pair(completion_queue_, depth(), inline_limit_);
    transport_.by_number_[initiator_->qp_num] = &link_;
    if (!link_.send_notice({Notice::Type::open, initiator_->qp_num}, false)) throw Error(FI_ENOMEM);
    ++own_generation_;
    state_ = State::opening;
  } catch (...) {
    const Error error = current_error();
    log::info(
        [&] { return "RMA to " + link_.remote.text() + " goes by packets: " + error.what(); });
    close(kShortPause);
  }
}

void RmaChannel::close(Nanos pause) noexcept {
  if (initiator_) transport_.by_number_.erase(initiator_->qp_num);
  initiator_.reset();
  if (completion_queue_ != nullptr)
    transport_.queues_->release_completion_queue(std::exchange(completion_queue_, nullptr));
  state_ = State::closed;
  next_try_ = transport_.context_.clock.coarse_now() + pause;
}

void RmaChannel::answer(uint32_t initiator) noexcept {
  const TransportContext& context = transport_.context_;
  target_.reset();
  try {
    if (context.one_sided.target && transport_.device_.serves_alone &&
        !context.owner.counts_remote_access()) {
      uint32_t inline_limit = 0;
      // The target's queue pair has no completions, so it takes no room in the completion queue.
      target_ = create_queue_pair(link_.completion_queue_, 1, inline_limit);
      connect(*target_, initiator, link_.peer_generation_, true);
    }
  } catch (...) {
    const Error error = current_error();
    log::info(
        [&] { return "RMA from " + link_.remote.text() + " goes by packets: " + error.what(); });
    target_.reset();
  }
  link_.send_answer(target_ ? Notice{Notice::Type::opened, target_->qp_num}
                            : Notice{Notice::Type::declined});
}

void RmaChannel::on_notice(Notice notice) noexcept {
  if (notice.type == Notice::Type::open) return answer(notice.value);
  if (state_ != State::opening) return link_.abort({FI_EIO, "the peer sent a notice out of turn"});
  if (notice.type != Notice::Type::opened) return close(kShortPause);
  try {
    connect(*initiator_, notice.value, own_generation_, false);
  } catch (...) {
    return close(kShortPause);
  }
  state_ = State::open;
  packets_ = confirmed_packets_ = 0;
  // Some drivers only repeat the sequence number that they were given. An empty write advances the
  // real number, so that `served` can tell such a driver's answer from a true one.
  ibv_send_wr work{};
  work.opcode = IBV_WR_RDMA_WRITE;
  work.send_flags = IBV_SEND_SIGNALED;
  post(work, {}, {});
}

OneSided RmaChannel::access(Access access, LocalBuffer local, RemoteBuffer region,
                            void* request) noexcept {
  Device& device = transport_.device_;
  Queues& queues = *transport_.queues_;
  const std::optional<RegionKey> key = RegionKey::parse(region.key);
  const size_t requests = device.count_pieces(access, local.size);
  if (!key || requests == 0 || requests > depth()) return OneSided::refused;
  if (state_ == State::closed && !is_paused()) open();
  if (state_ == State::closed) return OneSided::refused;
  if (state_ != State::open || posted_ - completed_ + requests > depth()) return OneSided::later;

  const bool writes = access == Access::write;
  const bool is_inline = writes && local.size <= inline_limit_;
  const bool fits_buffer = local.size <= queues.packet_limit();
  Operation operation{request, {}, {}, {}, {}, writes ? LocalBuffer() : local, 0, writes};
  Buffer source{local.data, 0};
  if (!is_inline) {
    operation.lease =
        device.lease(local, writes ? memory::kLocalRead : memory::kLocalWrite, !fits_buffer);
    if (operation.lease) {
      source.key = operation.lease.region().lkey;
    } else if (!fits_buffer) {
      return OneSided::refused;
    } else if (queues.next_send_buffer(link_.buffers_held_).data == nullptr) {
      return OneSided::later;
    } else {
      source = operation.bounce = queues.take_send_buffer();
      ++link_.buffers_held_;
      if (writes) std::memcpy(source.data, local.data, local.size);
      if (!writes) operation.copy_to = {local.data, local.size};
      link_.eager_bytes += local.size;
    }
  }

  // A canary also stays if the registration has old pages.
  if (!writes && (device.may_cut_reads_short() || operation.lease))
    operation.canary = {{source.data, local.size}, request};

  // The application may have held sends back for this, its last operation.
  transport_.flush_batch();
  for (size_t done = 0; done < local.size;) {
    const size_t size = device.next_piece(access, local.size - done);
    ibv_send_wr work{};
    work.opcode = writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    work.send_flags = IBV_SEND_SIGNALED | (is_inline ? IBV_SEND_INLINE : 0);
    work.wr.rdma = {region.address + key->bias() + done, key->rkey()};
    const ibv_sge piece{reinterpret_cast<uintptr_t>(source.data + done),
                        static_cast<uint32_t>(size), source.key};
    done += size;
    ++transport_.context_.stats.verbs_rma_requests;
    if (post(work, piece, done == local.size ? operation : Operation())) continue;
    // The link is closing, and leaves the operation in doubt.
    retire(operation);
    break;
  }
  Stats& stats = transport_.context_.stats;
  if (operation.bounce.data == nullptr)
    (writes ? stats.verbs_rdma_write_bytes : stats.verbs_rdma_read_bytes) += local.size;
  return OneSided::started;
}

bool RmaChannel::post(ibv_send_wr work, ibv_sge piece, Operation operation) noexcept {
  work.wr_id = (posted_ + 1) | Queues::kOneSidedFlag;
  work.sg_list = &piece;
  work.num_sge = piece.length != 0 ? 1 : 0;
  operation.packets = packets_ += std::max((piece.length + mtu_ - 1) / mtu_, 1U);
  ibv_send_wr* rejected = nullptr;
  if (const int failure = ibv_post_send(initiator_.get(), &work, &rejected)) {
    transport_.close(link_, system_error("post to the send queue", std::abs(failure)));
    return false;
  }
  operation_at(++posted_) = operation;
  Stats& stats = transport_.context_.stats;
  ++stats.verbs_post_calls;
  ++stats.verbs_work_requests;
  return true;
}

void RmaChannel::retire(const Operation& operation) noexcept {
  transport_.device_.end_lease(operation.lease);
  if (operation.bounce.data == nullptr) return;
  transport_.queues_->give_back(operation.bounce);
  --link_.buffers_held_;
}

bool RmaChannel::has_put() const {
  for (uint64_t number = completed_ + 1; number <= posted_; ++number)
    if (operation_at(number).is_put) return true;
  return false;
}

// Only a refusal shows that no later request has landed. After silence, or an error at our end, any
// of the puts may have landed, with only its acknowledgement lost.
OneSidedEnd RmaChannel::judge(ibv_wc_status status, bool is_unread) noexcept {
  if (state_ != State::open) return was_refused_ ? OneSidedEnd::dropped : OneSidedEnd::doubtful;
  // The queue pair is left alone after a doubtful read, since later puts may have landed.
  if (status == IBV_WC_SUCCESS) return is_unread ? OneSidedEnd::doubtful : OneSidedEnd::done;
  state_ = State::flushing;
  was_refused_ = is_refusal(status);
  pause_after_flush_ = status == IBV_WC_RETRY_EXC_ERR ? kLongPause : 0;
  halt(initiator_.get());
  return was_refused_ ? OneSidedEnd::refused : OneSidedEnd::doubtful;
}

// Every request is signalled, so each has a completion, and they come in order.
void RmaChannel::digest(const ibv_wc& completion) noexcept {
  if (is_idle()) return;
  // Only the peer can say what became of a put, and it does so on the next link.
  if (state_ == State::open && completion.status != IBV_WC_SUCCESS &&
      !is_refusal(completion.status) && has_put())
    transport_.close(link_, completion_error(completion.status, transport_.device_));
  const Operation operation = operation_at(++completed_);
  if (completion.status == IBV_WC_SUCCESS) confirmed_packets_ = operation.packets;
  // Once the endpoint is closing, the application may have freed its buffer.
  const bool may_touch = !link_.is_aborted && !transport_.context_.owner.is_closing();
  const bool is_unread =
      operation.canary && may_touch && operation.canary.take_back(operation.request);
  const OneSidedEnd end = judge(completion.status, is_unread);
  const bool succeeded = end == OneSidedEnd::done;
  if (is_unread && completion.status == IBV_WC_SUCCESS && operation.lease)
    link_.distrust(operation.local);
  // What fails on a link that is closing ends with the link.
  const bool reports = operation.request != nullptr && !link_.is_aborted &&
                       (succeeded || link_.state == Link::State::ready);
  if (succeeded && may_touch && !operation.copy_to.empty())
    std::memcpy(operation.copy_to.data(), operation.bounce.data, operation.copy_to.size());
  if (succeeded) memory::note_written(operation.local.data, operation.local.size);
  retire(operation);
  // The peer's device has answered, which says nothing of its process.
  if (succeeded) link_.heard_from_ = true;
  if (reports) {
    const bool is_redone = end == OneSidedEnd::doubtful ? operation.local.size != 0 : !succeeded;
    transport_.context_.stats.verbs_rma_redone += is_redone ? 1 : 0;
    transport_.context_.owner.one_sided_finished(operation.request, end);
  }
  if (state_ != State::flushing || !is_idle() || link_.state != Link::State::ready) return;
  close(pause_after_flush_);
  // Reopen now, while the peer has to attend to what is redone anyway.
  if (pause_after_flush_ == 0) open();
}

void RmaChannel::stop() noexcept {
  // A queue pair that has refused a request may or may not have counted it.
  if (target_ && (link_.is_aborted || query(*target_).qp_state != IBV_QPS_RTS)) target_.reset();
  halt(target_.get());
  halt(initiator_.get());
  const uint64_t unconfirmed = packets_ - confirmed_packets_;
  if (state_ != State::open || link_.is_aborted || unconfirmed > RmaPosition::kSequenceMask / 2)
    return;
  const RmaPosition confirmed{own_start_.channel,
                              static_cast<uint32_t>(own_start_.sequence + confirmed_packets_)};
  for (uint64_t number = completed_ + 1; number <= posted_; ++number)
    if (const Operation& operation = operation_at(number); operation.is_put)
      transport_.context_.owner.one_sided_in_doubt(
          operation.request,
          {confirmed, static_cast<uint32_t>(operation.packets - confirmed_packets_),
           static_cast<uint32_t>(unconfirmed)});
}

RmaPosition RmaChannel::served() const noexcept {
  const ibv_qp_attr found = target_ ? query(*target_) : ibv_qp_attr{};
  const bool is_true = found.qp_state == IBV_QPS_ERR && found.rq_psn != peer_start_.sequence;
  return is_true ? RmaPosition{peer_start_.channel, found.rq_psn} : RmaPosition();
}

}  // namespace keel::verbs

// Posting, completions and the end of links. connect.cpp has their beginning.
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

// Without a cache every byte is copied anyway, so a handshake buys nothing for longer.
constexpr size_t kUncachedEagerLimit = 256 << 10;
// Room for the fields that precede the data of an RMA packet.
constexpr size_t kPacketSlack = 128;
// Not every device says when the last receive of a stopped queue pair has completed.
constexpr Nanos kReceiveGrace = 20 * kMillisecond;
constexpr Nanos kClosePatience = kSecond;

// Soft RoCE passes on the kernel's bit for this, which to libibverbs means a good IP checksum. No
// reliable connection reports those.
constexpr unsigned kInvalidated = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK;

Error completion_error(ibv_wc_status status) {
  if (status == IBV_WC_RETRY_EXC_ERR)
    return {FI_EHOSTUNREACH, "the peer's device does not answer: the peer or the link is down"};
  return Error::formatted(FI_EIO, "the connection failed: %s", ibv_wc_status_str(status));
}

}  // namespace

Transport::Transport(const TransportContext& context, Device& device)
    : context_(context),
      device_(device),
      channel_(open_channel()),
      listener_(create_id(*channel_, nullptr)) {
  const uint16_t port = context.self.port;
  sockaddr_storage address = device.port().ip.with_port(port);
  checked(rdma_bind_addr(listener_.get(), reinterpret_cast<sockaddr*>(&address)),
          format("bind to %s port %u", device.port().ip.text().c_str(), port).c_str());
  checked(rdma_listen(listener_.get(), SOMAXCONN), "listen for RDMA connections");
  set_nonblocking(channel_->fd);
  context.bells.add(mailbox_.fd());
  context.bells.add(channel_->fd);
  context.bells.add(device.context()->async_fd);
  context.self.flags |= Address::kVerbs;
  context.self.port = ntohs(rdma_get_src_port(listener_.get()));
  context.self.ip = device.port().ip;
}

Transport::~Transport() {
  batch_size_ = 0;
  for (Link& link : links_) link.abort(Error(FI_ECANCELED));
  while (!links_.empty()) destroy(links_.front());
  context_.bells.remove(mailbox_.fd());
  context_.bells.remove(channel_->fd);
  context_.bells.remove(device_.context()->async_fd);
}

Queues& Transport::open_queues() {
  if (!queues_) {
    eager_limit_ = context_.settings.eager_limit.value_or(
        device_.cache().enabled() ? kCachedEagerLimit : kUncachedEagerLimit);
    queues_.emplace(
        device_,
        std::clamp<size_t>(eager_limit_ + kPacketSlack, kSmallestPacketLimit, kLargestPacketLimit),
        context_.bells, mailbox_);
  }
  return *queues_;
}

Handle<ibv_mw> Transport::take_window() {
  if (free_windows_.empty())
    return Handle<ibv_mw>(ibv_alloc_mw(device_.protection_domain(), IBV_MW_TYPE_2));
  Handle<ibv_mw> window = std::move(free_windows_.back());
  free_windows_.pop_back();
  return window;
}

void Transport::keep_window(Handle<ibv_mw>& window) noexcept {
  try {
    free_windows_.push_back(std::move(window));
  } catch (const std::bad_alloc&) {
    // Its holder frees it.
  }
}

std::byte* Transport::stage_for(Link& link) {
  if (batch_link_ != &link || batch_size_ == kBatchSize) flush_batch();
  batch_link_ = &link;
  return batch_payloads_[batch_size_];
}

ibv_send_wr& Transport::add_to_batch(const ibv_send_wr& work, const ibv_sge& piece) {
  ibv_send_wr& added = batch_[batch_size_] = work;
  added.sg_list = &(batch_pieces_[batch_size_] = piece);
  // To some devices a piece of length 0 means 2 GiB.
  added.num_sge = piece.length != 0 ? 1 : 0;
  if (batch_size_++ != 0) batch_[batch_size_ - 2].next = &added;
  return added;
}

void Transport::post_batch() {
  context_.stats.verbs_work_requests += std::exchange(batch_size_, 0);
  ++context_.stats.verbs_post_calls;
  ibv_send_wr* rejected = nullptr;
  if (const int failure = ibv_post_send(batch_link_->queue_pair_.get(), batch_, &rejected))
    close(*batch_link_, system_error("post to the send queue", std::abs(failure)));
}

unsigned Transport::poll() noexcept {
  if (links_.empty()) return 0;
  flush_batch();
  unsigned seen = 0;
  if (std::exchange(has_undelivered_, false)) [[unlikely]]
    for (Link& link : links_) seen += deliver(link);
  for (size_t index = 0; queues_ && index < queues_->completion_queue_count(); ++index) {
    ibv_wc completions[kPollBatch];
    const int count = ibv_poll_cq(queues_->completion_queue(index), kPollBatch, completions);
    if (count < 0) fail_all("the completion queue cannot be polled");
    for (int i = 0; i < count; ++i, ++seen) digest(completions[i]);
  }
  if (seen == 0 && !closing_.empty()) seen = reap();
  if (seen != 0) {
    flush_batch();
    if (queues_) queues_->refill();
  }
  return seen;
}

void Transport::digest(const ibv_wc& completion) {
  const bool is_receive = (completion.wr_id & Queues::kReceiveFlag) != 0;
  const bool succeeded = completion.status == IBV_WC_SUCCESS;
  const auto found = by_number_.find(completion.qp_num);
  if (is_receive && (found == by_number_.end() || !succeeded)) queues_->recycle(completion.wr_id);
  if (found == by_number_.end()) return;
  Link& link = *found->second;

  if ((completion.wr_id & Queues::kOneSidedFlag) != 0) return link.rma_->digest(completion);
  if (!succeeded) {
    close(link, completion_error(completion.status));
    if (!is_receive) link.retire_through(completion.wr_id, false);
    return;
  }
  link.heard_from_ = true;
  if (!is_receive) {
    link.retire_through(completion.wr_id, true);
    link.confirmed_ = completion.wr_id;
    return;
  }
  // A packet can overtake the last message of the handshake.
  if (link.state == Link::State::connecting) {
    rdma_notify(link.id_.get(), IBV_EVENT_COMM_EST);
    established(link);
  }
  link.is_receiving = true;
  if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) {
    queues_->recycle(completion.wr_id);
    return link.on_notice(Notice::of(completion.imm_data));
  }
  ++link.activity_;
  if ((completion.wc_flags & kInvalidated) != 0) link.note_shut(completion.invalidated_rkey);
  if (completion.opcode != IBV_WC_RECV ||
      (completion.byte_len != 0 && completion.byte_len < sizeof(PacketHeader)))
    link.abort({FI_EIO, "the peer sent a packet without a header"});
  Received& record = queues_->record_of(completion.wr_id);
  record.id = completion.wr_id;
  record.length = completion.byte_len;
  link.undelivered_.push_back(record);
  deliver(link);
}

unsigned Transport::deliver(Link& link) {
  unsigned packets = 0;
  for (; !link.undelivered_.empty(); link.undelivered_.pop_front(), ++packets) {
    const Received& record = link.undelivered_.front();
    if (!link.aborted_ && record.length == 0) {
      link.fate = Fate::closed;
    } else if (!link.aborted_) {
      const std::byte* data = queues_->received(record.id);
      Packet packet{{}, data + sizeof packet.header, record.length - sizeof packet.header};
      std::memcpy(&packet.header, data, sizeof packet.header);
      if (!context_.owner.deliver(link, packet)) {
        has_undelivered_ = true;
        break;
      }
    }
    queues_->recycle(record.id);
  }
  return packets;
}

Link& Transport::new_link(const Address& peer) {
  auto* link = new Link(*this, peer, context_.stats);
  links_.push_back(*link);
  return *link;
}

void Transport::destroy(Link& link) {
  if (batch_link_ == &link) batch_size_ = 0;
  if (link.queue_pair_) by_number_.erase(link.queue_pair_->qp_num);
  delete &link;
}

// The link lives on until its queue pair has drained, so that packets which did arrive are
// delivered and the device has let go of every buffer.
void Transport::close(Link& link, Error cause) {
  if (link.state == Link::State::closing) return;
  const bool was_ready = link.state == Link::State::ready;
  link.state = Link::State::closing;
  link.failure = std::move(cause);
  link.closed_at_ = now();
  link.unsettled_.unlink();
  closing_.push_back(link);
  if (link.phase_ < Link::Phase::accepted) {
    link.receives_ended_ = true;
    return;
  }
  halt(link.queue_pair_.get());
  if (link.rma_) link.rma_->stop();
  rdma_disconnect(link.id_.get());
  if (was_ready) link.post_marker();
}

void Transport::fail_all(const char* cause) {
  for (Link& link : links_) close(link, {FI_EIO, cause});
}

void Transport::read_mailbox() {
  for (const EventMailbox::Event& event : mailbox_.take()) {
    if (event.type == IBV_EVENT_SRQ_LIMIT_REACHED) {
      queues_->watch_receive_buffers();
    } else if (!event.queue_pair) {
      fail_all(ibv_event_type_str(event.type));
    } else if (const auto found = by_number_.find(*event.queue_pair); found != by_number_.end()) {
      // An RmaChannel learns all that it needs from its completions.
      Link& link = *found->second;
      if (link.queue_pair_->qp_num == *event.queue_pair) link.on_device_event(event.type);
    }
  }
}

// Runs only when the completion queues are empty.
unsigned Transport::reap() {
  const Nanos time = now();
  unsigned reaped = 0;
  for (auto each = closing_.begin(); each != closing_.end();) {
    Link& link = *each++;
    const Nanos waited = time - link.closed_at_;
    const bool drained = link.is_idle() && (link.receives_ended_ || waited > kReceiveGrace);
    // One more empty poll must follow the moment at which the last completion was written.
    if ((!drained && waited < kClosePatience) || !std::exchange(link.drained_, true)) continue;
    if (!link.undelivered_.empty()) continue;
    if (link.fate == Fate::closed) link.failure = {FI_ESHUTDOWN, "the peer closed its endpoint"};
    // Before a connection stands, a peer that has closed and one that has died look the same.
    const int code = link.failure.code();
    if (!link.is_receiving && (code == FI_ECONNREFUSED || code == FI_ECONNRESET))
      link.fate = Fate::unknown;
    context_.owner.link_down(link);
    destroy(link);
    ++reaped;
  }
  return reaped;
}

void Transport::service() noexcept {
  if (queues_) queues_->acknowledge_wakeups();
  read_connection_events();
  device_.dispatch_events();
  read_mailbox();
}

void Transport::tick() noexcept {
  read_mailbox();
  if (queues_) queues_->relieve_starvation();
  device_.cache().collect();
  if (device_.has_failed()) fail_all("the RDMA device has failed");
  check_deadlines();
}

bool Transport::needs_ticks() const noexcept {
  return !closing_.empty() || (queues_ && queues_->is_starved()) ||
         std::any_of(timed_.begin(), timed_.end(),
                     [](const Link& link) { return link.phase_ == Link::Phase::postponed; });
}

void Transport::request_wakeups() noexcept {
  if (queues_) queues_->request_wakeups();
}

}  // namespace keel::verbs

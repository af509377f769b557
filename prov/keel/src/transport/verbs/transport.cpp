// Posting, completions and closing links. connect.cpp and accept.cpp open them.
#include "transport/verbs/transport.h"

#include "base/shortage.h"

namespace keel::verbs {
namespace {

// Without a cache every byte is copied anyway, so a rendezvous gains nothing below this size.
constexpr size_t kUncachedEagerLimit = 256 << 10;
// Room for the fields that precede the data of an RMA packet.
constexpr size_t kPacketSlack = 128;
// Not every device says when the last receive of a stopped queue pair has completed.
constexpr Nanos kReceiveGrace = 20 * kMillisecond;
constexpr Nanos kClosePatience = kSecond;
// A sender that has been silent for this long gives up its credit, if others lack buffers.
constexpr Nanos kSharingInterval = 100 * kMillisecond;

// For a link that has ended with neither a goodbye nor a verdict of ours.
Fate fate_after(const Link& link) {
  const int code = link.failure.code();
  // Before a connection stands, a peer that has closed and one that has died look the same.
  if (!link.is_receiving && code == FI_ECONNREFUSED) return Fate::unknown;
  constexpr int kFaultsOfPath[] = {EHOSTUNREACH, ECONNRESET, EIO,    ETIMEDOUT,
                                   ENETUNREACH,  ENETDOWN,   ENODEV, EADDRNOTAVAIL};
  return link.is_receiving || std::ranges::count(kFaultsOfPath, code) != 0 ? Fate::cut_off
                                                                           : Fate::failed;
}

}  // namespace

Error completion_error(ibv_wc_status status, const Device& device) {
  const char* hint =
      device.stops_under_congestion() ? "; on soft RoCE, congestion can cause that" : "";
  if (status == IBV_WC_RETRY_EXC_ERR)
    return Error::formatted(FI_EHOSTUNREACH, "the peer's RDMA device has stopped answering%s",
                            hint);
  return Error::formatted(FI_EIO, "the connection failed: %s%s", ibv_wc_status_str(status),
                          status == IBV_WC_WR_FLUSH_ERR ? hint : "");
}

Transport::Transport(const TransportContext& context, Device& device, Role role)
    : context_(context), device_(device), role_(role) {
  if (context.self.has(Address::kNamed)) device.expect_strangers();
  if (device.port().has_ip()) open_listener();
  context.urgent_events.add(mailbox_.fd());
  context.urgent_events.add(device.context()->async_fd);
}

Transport::~Transport() {
  batch_size_ = 0;
  pending_.clear();
  for (Link& link : links_) link.abort(Error(FI_ECANCELED));
  while (!links_.empty()) destroy(links_.front());
  context_.urgent_events.remove(mailbox_.fd());
  if (channel_) context_.urgent_events.remove(channel_->fd);
  context_.urgent_events.remove(device_.context()->async_fd);
}

size_t Transport::eager_limit() const noexcept {
  return context_.settings.eager_limit.value_or(device_.cache().enabled() ? kCachedEagerLimit
                                                                          : kUncachedEagerLimit);
}

// Where each peer needs buffers of its own, many small ones serve better than a few large. The
// first answer stands, since associations rely on it.
uint32_t Transport::replay_limit() const noexcept {
  if (packet_limit_ != 0) return packet_limit_;
  size_t payload = eager_limit() + kPacketSlack;
  if (!context_.settings.eager_limit)
    payload = device_.has_shared_queues()
                  ? std::min(payload, ReceivePool::largest_payload(context_.owner.expected_peers()))
                  : 0;
  return packet_limit_ = static_cast<uint32_t>(
             std::clamp<size_t>(payload, kSmallestPacketLimit, kLargestPacketLimit));
}

Queues& Transport::open_queues() {
  if (queues_) return *queues_;
  const size_t packet_limit = replay_limit();
  const size_t stride = Queues::stride_of(packet_limit);
  budget_.plan(context_.settings, ReceivePool::link_cost(device_, stride) * stride);
  return queues_.emplace(device_, packet_limit, budget_.planned(), context_, mailbox_);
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
    // The caller still has the window, and frees it.
  }
}

std::byte* Transport::stage_for(Link& link) {
  if (batch_link_ != &link || batch_size_ == kBatchSize) flush_batch();
  batch_link_ = &link;
  return batch_payloads_[batch_size_];
}

ibv_send_wr& Transport::add_to_batch(const ibv_sge& piece) {
  const size_t index = batch_size_++;
  ibv_send_wr& added = batch_[index];
  added.next = nullptr;
  added.sg_list = &(batch_pieces_[index] = piece);
  // To some devices a piece of length 0 means 2 GiB.
  added.num_sge = piece.length != 0 ? 1 : 0;
  if (index != 0) batch_[index - 1].next = &added;
  return added;
}

unsigned Transport::poll() noexcept {
  if (links_.empty()) return 0;
  flush_batch();
  // `looks_idle` has just taken completions from the only queue, and their packets should not wait
  // for a second look.
  const bool was_quick_polled = polled_count_ != 0;
  unsigned seen = was_quick_polled ? digest_polled() : 0;
  // A link can go only once the queues have been empty, which other links' traffic must not put
  // off. That traffic gets no credit meanwhile, so it does end.
  const bool reaps = !closing_.empty();
  const size_t queues =
      queues_ && (reaps || !was_quick_polled) ? queues_->completion_queue_count() : 0;
  for (size_t index = 0; index < queues; ++index) {
    unsigned count = 0;
    do {
      polled_count_ = ibv_poll_cq(queues_->completion_queue(index), kPollBatch, polled_);
      seen += count = polled_count_ != 0 ? digest_polled() : 0;
    } while (reaps && count == kPollBatch);
  }
  if (!spent_.empty()) seen += take_arrivals();
  if (reaps) seen += reap();
  if (seen != 0) flush_batch();
  if (has_news_) [[unlikely]]
    accept_pending();
  return seen;
}

bool Transport::looks_idle() noexcept {
  if (batch_size_ != 0 || polled_count_ != 0) return false;
  polled_count_ = ibv_poll_cq(queues_->completion_queue(0), kPollBatch, polled_);
  return polled_count_ == 0;
}

unsigned Transport::take_arrivals() {
  unsigned packets = 0;
  for (auto each = spent_.begin(); each != spent_.end();) {
    Link& link = *each++;
    packets += deliver(link);
    if (link.replenish() && link.undelivered_.empty()) link.in_spent_.unlink();
  }
  return packets;
}

void Transport::share_out_credit(Nanos time) {
  if (time < next_sharing_out_ || !queues_->receives().was_contended()) return;
  next_sharing_out_ = time + kSharingInterval;
  size_t streaming = 0;
  for (Link& link : links_) {
    if (std::exchange(link.has_streamed_, false)) {
      ++streaming;
    } else {
      link.recall_credit();
    }
  }
  queues_->receives().share_among(streaming);
}

[[gnu::flatten]] unsigned Transport::digest_polled() {
  const int count = std::exchange(polled_count_, 0);
  if (count < 0) return fail_all({FI_EIO, "the completion queue cannot be polled"}), 0;
  for (const ibv_wc *next = polled_, *end = next + count; next != end;) {
    const auto found = by_number_.find(next->qp_num);
    if (found == by_number_.end()) [[unlikely]] {
      recycle_orphan(*next++);
    } else if ((next->wr_id & Received::kFlag) == 0) {
      digest(*found->second, *next++);
    } else if (next->status != IBV_WC_SUCCESS) [[unlikely]] {
      receive_failed(*found->second, *next++);
    } else {
      next = receive(*found->second, next, end);
    }
  }
  return static_cast<unsigned>(count);
}

[[gnu::noinline]] void Transport::recycle_orphan(const ibv_wc& completion) {
  ReceivePool& pool = queues_->receives();
  if ((completion.wr_id & Received::kFlag) != 0 && pool.shared_queue() != nullptr)
    pool.repost(Received::of(completion));
}

[[gnu::noinline]] void Transport::digest(Link& link, const ibv_wc& completion) {
  if ((completion.wr_id & Queues::kOneSidedFlag) != 0) return link.rma_->digest(completion);
  if (completion.status != IBV_WC_SUCCESS) {
    const bool is_silence = completion.status == IBV_WC_RETRY_EXC_ERR;
    if (is_silence) {
      link.silent_for = (kTransportRetries + 1) * (Nanos{4096} << kAckTimeout);
      if (link.state != Link::State::closing) note_silence(link);
    }
    close(link, is_silence && link.confirmed_ == 0 ? failed_test()
                                                   : completion_error(completion.status, device_));
    return link.retire_through(completion.wr_id, false);
  }
  link.heard_from_ = true;
  link.retire_through(completion.wr_id, true);
  link.confirmed_ = completion.wr_id;
  if (link.has_had_test_) established(link);
}

void Transport::receive_failed(Link& link, const ibv_wc& completion) {
  Received* record = Inbox::take(completion, link.inbox_->owner_tag(completion.qp_num));
  if (record == nullptr) return;
  if (!link.in_spent_.is_linked()) spent_.push_back(link);
  link.inbox_->recycle(*record, false);
  // A flush has a cause, which a send will report.
  if (completion.status != IBV_WC_WR_FLUSH_ERR || link.posted_ == link.completed_)
    close(link, completion_error(completion.status, device_));
}

// Takes a run of good receives of one link, beginning with `first`, which must be one. Returns the
// end of the run.
const ibv_wc* Transport::receive(Link& link, const ibv_wc* first, const ibv_wc* end) {
  Inbox& inbox = *link.inbox_;
  const uint32_t number = first->qp_num;
  const uint32_t tag = inbox.owner_tag(number);
  if (Received::of(*first).queue_pair != tag) return first + 1;
  if (!link.in_spent_.is_linked()) spent_.push_back(link);
  if (__builtin_expect(link.phase_ != Link::Phase::established, false) && takes_test(link, *first))
    return first + 1;
  link.heard_from_ = link.is_receiving = true;
  link.next_nudge_ = 0;
  const size_t most_payload = Queues::stride_of(queues_->packet_limit()) - sizeof(PacketHeader);
  uint64_t packets = 0;
  const ibv_wc* next = first;
  do {
    Received* record = Inbox::take(*next, tag);
    if (record == nullptr) continue;
    const uint32_t length = next->byte_len;
    if ((next->wc_flags & (IBV_WC_WITH_IMM | kInvalidated)) != 0) [[unlikely]] {
      if ((next->wc_flags & kInvalidated) != 0) link.note_shut(next->invalidated_rkey);
      // The opcode is no use: older irdma calls any receive with immediate data a write.
      if ((next->wc_flags & IBV_WC_WITH_IMM) != 0) {
        link.on_notice(Notice::of(next->imm_data));
        if (length == 0) {
          inbox.recycle(*record, false);
          continue;
        }
      }
    }
    const bool is_charged = length - sizeof(PacketHeader) <= most_payload && inbox.window.charge();
    // An empty message is a goodbye.
    if (__builtin_expect(!is_charged, false) && length != 0) {
      inbox.recycle(*record, false);
      link.abort({FI_EIO, "the peer sent a packet of an impossible size, or without credit"});
      continue;
    }
    ++packets;
    move_to(link.undelivered_, *record);
  } while (++next != end && next->qp_num == number && next->status == IBV_WC_SUCCESS &&
           (next->wr_id & Received::kFlag) != 0);
  if (packets != 0) {
    link.activity_ += packets;
    link.traffic_ += packets;
    link.has_streamed_ = true;
    link.was_recalled_ = false;
  }
  return next;
}

unsigned Transport::deliver(Link& link) {
  unsigned total = 0;
  while (!link.undelivered_.empty()) {
    Packet run[kPollBatch];
    Packet* end = run;
    const auto first = link.undelivered_.begin();
    auto after = first;
    for (size_t room = kPollBatch;
         room != 0 && after != link.undelivered_.end() && after->length != 0;
         --room, ++after, ++end) {
      const std::byte* data = after->data();
      end->size = after->length - sizeof(PacketHeader);
      end->payload = data + sizeof(PacketHeader);
      std::memcpy(&end->header, data, sizeof(PacketHeader));
    }
    const bool is_goodbye = end == run;
    const size_t offered = is_goodbye ? 1 : static_cast<size_t>(end - run);
    const size_t taken =
        is_goodbye || link.is_aborted ? offered : context_.owner.deliver(link, {run, end});
    if (is_goodbye || taken != offered) after = std::next(first, static_cast<ptrdiff_t>(taken));
    link.inbox_->recycle(link.undelivered_, after, is_goodbye ? 0 : taken);
    total += static_cast<unsigned>(taken);
    if (taken != offered && !link.is_aborted) break;
    if (!is_goodbye || link.is_aborted) continue;
    link.fate = Fate::closed;
    // No connection manager will say when the peer's end has gone.
    if (link.infos_) close(link, Error(FI_ESHUTDOWN));
  }
  return total;
}

Link& Transport::new_link(const Address& peer) {
  auto* link = new Link(*this, peer, context_.stats);
  links_.push_back(*link);
  link->caps.can_suspend = !role_.is_spare;
  ++budget_.quota.connecting;
  link->give_up_at_ = context_.clock.coarse_now() + context_.settings.connect_timeout;
  return *link;
}

void Transport::destroy(Link& link) {
  if (batch_link_ == &link) batch_size_ = 0;
  if (link.state == Link::State::connecting) --budget_.quota.connecting;
  delete &link;
}

// The link lives on until its queue pair has drained, so that packets which did arrive are
// delivered and the device has let go of every buffer.
void Transport::close(Link& link, Error cause) {
  if (link.state == Link::State::closing) return;
  const bool was_ready = link.state == Link::State::ready;
  if (!was_ready) --budget_.quota.connecting;
  link.state = Link::State::closing;
  link.failure = std::move(cause);
  link.closed_at_ = context_.clock.now();
  link.transition_hook_.unlink();
  closing_.push_back(link);
  if (link.phase_ < Link::Phase::accepted || !link.queue_pair_) {
    link.receives_ended_ = true;
    return;
  }
  halt(link.queue_pair_.get());
  if (link.rma_) link.rma_->stop();
  if (link.id_) rdma_disconnect(link.id_.get());
  if (was_ready) link.post_marker();
}

// Runs only when the completion queues have just been emptied.
unsigned Transport::reap() {
  const Nanos time = context_.clock.now();
  unsigned reaped = 0;
  for (auto each = closing_.begin(); each != closing_.end();) {
    Link& link = *each++;
    const Nanos waited = time - link.closed_at_;
    const bool drained = link.is_idle() && (link.receives_ended_ || link.inbox_->is_flushed() ||
                                            waited > kReceiveGrace);
    // One more such poll must follow the moment at which the last completion was written.
    if ((!drained && waited < kClosePatience) || !std::exchange(link.drained_, true)) continue;
    if (!link.undelivered_.empty()) continue;
    if (link.fate == Fate::closed) link.failure = peer_has_closed();
    if (role_.is_spare && is_shortage(link.failure))
      link.failure = {FI_EHOSTUNREACH, link.failure.what()};
    if (link.rma_) link.served = link.rma_->served();
    if (link.fate == Fate::failed && !link.is_aborted) link.fate = fate_after(link);
    context_.owner.link_down(link);
    destroy(link);
    has_news_ = true;
    ++reaped;
  }
  return reaped;
}

void Transport::handle_events() noexcept {
  if (queues_) queues_->acknowledge_wakeups();
  if (channel_) read_connection_events();
  device_.dispatch_events();
  read_mailbox();
  if (has_news_) accept_pending();
}

void Transport::tick() noexcept {
  const Nanos time = context_.clock.coarse_now();
  read_mailbox();
  if (queues_) {
    queues_->relieve_starvation();
    share_out_credit(time);
  }
  device_.cache().collect();
  if (channel_ && !listener_) listen_again();
  budget_.tick(time);
  check_deadlines();
  if (!pending_.empty()) accept_pending();
  break_standstill(time);
}

bool Transport::needs_ticks() const noexcept {
  return !closing_.empty() || !pending_.empty() || !spent_.empty() ||
         (queues_ && queues_->is_starved()) ||
         std::any_of(timed_.begin(), timed_.end(),
                     [](const Link& link) { return link.phase_ == Link::Phase::postponed; });
}

void Transport::request_wakeups() noexcept {
  if (queues_) queues_->request_wakeups();
}

}  // namespace keel::verbs

// Polling, sleeping and the end of links. connect.cpp has their beginning.
#include "transport/shm/transport.h"

#include <bit>

#include "base/hash.h"
#include "transport/shm/memfd.h"

namespace keel::shm {
namespace {

constexpr Nanos kProbeInterval = 500 * kMillisecond;

}  // namespace

Transport::Transport(const TransportContext& context)
    : context_(context),
      segment_file_(create_memory("keel-segment", sizeof(SharedSegment))),
      segment_memory_(Mapping::shared(segment_file_.get(), sizeof(SharedSegment))),
      bounce_(segment_memory_.as<SharedSegment>()->bounce),
      facts_(ProcessFacts::of_self(context.settings.single_copy != SingleCopy::off)),
      token_(random_id()) {
  doorbell_ = &segment_memory_.as<SharedSegment>()->doorbell;
  if (context.settings.use_shm)
    bootstrap_.emplace(context.self.id, context.settings.shm_dir, context.auth_key.present(),
                       context.events);
}

Transport::~Transport() {
  // From here on, peers reject what they read from our memory.
  token_.store(0);
  for (auto& links : links_)
    while (!links.empty()) destroy(links.front());
}

Link& Transport::new_link(const Address& peer) {
  // One core is both ends of a link to self, so the ring is always the best there.
  BounceBuffer* bounce = peer.id != context_.self.id ? &bounce_ : nullptr;
  auto* link = new Link(*this, peer, bounce, context_.settings, context_.stats);
  link->doorbell_bit_ = next_bit_++ % kDoorbellBits;
  link->next_probe_ = coarse_now() + kProbeInterval;
  links_[link->doorbell_bit_].push_back(*link);
  return *link;
}

void Transport::stop_reading(Link& link) {
  if (link.examined()) link.in_.segment()->attention.store(RingSegment::kReaderGone);
}

void Transport::destroy(Link& link) {
  stop_reading(link);
  hang_up(link);
  bounce_.forget(link.out_);
  std::erase(polled_, &link);
  delete &link;
}

void Transport::close(Link& link, Error cause) {
  if (link.state == Link::State::closing) return;
  link.state = Link::State::closing;
  link.failure = std::move(cause);
  link.unsettled_.unlink();
  closing_.push_back(link);
}

unsigned Transport::reap() {
  // A peer's hello, and with it a ring of messages, may have outlived the peer.
  while (answer_calls()) {
  }
  unsigned reaped = 0;
  for (auto each = closing_.begin(); each != closing_.end();) {
    Link& link = *each++;
    if (link.examined() && !link.aborted_ && link.in_.has_packet()) {
      start_polling(link);
      continue;
    }
    stop_reading(link);
    context_.owner.link_down(link);
    destroy(link);
    ++reaped;
  }
  return reaped;
}

void Transport::probe(Link& link, Nanos time) {
  if (time < link.next_probe_ || link.state != Link::State::ready) return;
  link.next_probe_ = time + kProbeInterval;
  if (link.examined() && link.in_.has_packet()) start_polling(link);
  if (link.remote.id == context_.self.id) return;
  if (link.attention() == RingSegment::kReaderGone) return link.peer_closed();
  if (bootstrap_->is_present(link.remote.id, link.route_)) return;
  link.peer_is_dead_ = true;
  close(link, {FI_ECONNRESET, "the peer's process has ended"});
}

void Transport::start_polling(Link& link) {
  if (link.watch_ == Link::Attention::parked) polled_.push_back(&link);
  if (link.watch_ >= Link::Attention::asked) link.in_.segment()->attention.store(0);
  link.watch_ = Link::Attention::busy;
}

void Transport::ask_for_attention(Link& link) {
  link.in_.segment()->attention.store(1U + link.doorbell_bit_);
  link.watch_ = Link::Attention::asked;
}

void Transport::answer_doorbell() {
  for (uint64_t bits = doorbell_->bits.exchange(0); bits != 0; bits &= bits - 1)
    for (Link& link : links_[std::countr_zero(bits)])
      if (link.examined() && link.in_.has_packet()) start_polling(link);
}

void Transport::announce_space(Link& link) {
  link.in_.segment()->wants_space.store(0);
  link.wake_peer();
}

void Transport::wake(const Link& link) const {
  if (bootstrap_) bootstrap_->wake(link.remote.id, link.route_);
}

void Transport::tick() {
  for (auto each = connecting_.begin(); each != connecting_.end();) retry_hello(*each++);
  if (!calls_.empty()) answer_calls();

  std::erase_if(polled_, [](Link* link) {
    if (link->watch_ == Link::Attention::busy) {
      link->watch_ = Link::Attention::quiet;
    } else if (link->watch_ == Link::Attention::quiet) {
      ask_for_attention(*link);
    } else if (link->in_.segment()->knows_doorbell.load() != 0 && !link->in_.has_packet()) {
      link->watch_ = Link::Attention::parked;
    }
    return link->watch_ == Link::Attention::parked;
  });
}

void Transport::request_wakeups() {
  doorbell_->sleeping.store(1);
  for (Link* link : polled_) ask_for_attention(*link);
  for (auto& links : links_)
    for (Link& link : links)
      if (link.blocked_) link.out_.segment()->wants_space.store(1);
}

bool Transport::has_packets() const {
  return doorbell_->bits.load() != 0 || !closing_.empty() ||
         std::any_of(polled_.begin(), polled_.end(),
                     [](const Link* link) { return link->in_.has_packet(); });
}

bool Transport::can_sleep() {
  bool idle = !has_packets();
  for (auto& links : links_)
    for (Link& link : links)
      if (std::exchange(link.blocked_, false) && link.out_.refresh()) idle = false;
  return idle;
}

}  // namespace keel::shm

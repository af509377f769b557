// Polling, sleeping and closing links. connect.cpp and accept.cpp open them.
#include "transport/shm/transport.h"

#include <unistd.h>

#include <bit>

#include "base/hash.h"
#include "base/unix_socket.h"
#include "transport/shm/memfd.h"

namespace keel::shm {
namespace {

// Far longer than a store takes to become visible to another core.
constexpr Nanos kStoreLatency = kMillisecond;

}  // namespace

Transport::Transport(const TransportContext& context)
    : context_(context),
      segment_file_(create_memory("keel-segment", sizeof(SharedSegment))),
      segment_memory_(Mapping::shared(segment_file_.get(), sizeof(SharedSegment))),
      bounce_file_(context.auth_key.present() || !is_surely_own_user(geteuid())
                       ? create_memory("keel-bounce", kBounceBytes)
                       : UniqueFd()),
      bounce_memory_(bounce_file_ ? Mapping::shared(bounce_file_.get(), kBounceBytes) : Mapping()),
      bounce_(bounce_file_ ? bounce_memory_.as<std::byte>()
                           : segment_memory_.as<SharedSegment>()->bounce),
      chooser_(context.clock),
      facts_(ProcessFacts::of_self(context.settings.single_copy != SingleCopy::off)),
      token_(random_id()) {
  doorbell_ = &segment_memory_.as<SharedSegment>()->doorbell;
  if (!context.settings.use_shm) {
    if (context.self.has(Address::kNamed)) service_ = Bootstrap::claim_service(context.self.port);
    return;
  }
  bootstrap_.emplace(context.self.id, context.settings.shm_dir, context.auth_key.present(),
                     context.urgent_events);
  if (context.self.has(Address::kNamed)) bootstrap_->listen_as_service(context.self.port);
  context.self.flags |= Address::kShm;
}

Transport::~Transport() {
  // From here on, peers reject what they read from our memory.
  token_.store(0);
  // Before the links, since a peer that finds its link dropped looks for our socket's file.
  bootstrap_.reset();
  for (auto& links : links_)
    while (!links.empty()) destroy(links.front());
}

Link& Transport::new_link(const Address& peer) {
  if (polled_.capacity() == link_count_) polled_.reserve(2 * link_count_ + 1);
  auto* link = new Link(*this, peer, context_);
  link->doorbell_bit_ = next_bit_++ % kDoorbellBits;
  links_[link->doorbell_bit_].push_back(*link);
  ++link_count_;
  return *link;
}

void Transport::destroy(Link& link) noexcept {
  if (link.is_receiving) link.in_.segment()->attention.store(RingSegment::kReaderGone);
  drop(link);
  chooser_.forget(link.choices_);
  bounce_.forget(link.out_, link.presence_ == Presence::dead || link.fate == Fate::closed);
  std::erase(polled_, &link);
  --link_count_;
  delete &link;
}

void Transport::close(Link& link, Error cause) noexcept {
  if (link.state == Link::State::closing) return;
  link.state = Link::State::closing;
  link.failure = std::move(cause);
  if (link.out_.segment() != nullptr) link.guards_.revoke_all(*link.out_.segment());
  move_to(closing_, link);
}

unsigned Transport::reap() noexcept {
  // A peer's hello, and with it a ring of messages, may have outlived the peer.
  accept_pending();
  unsigned reaped = 0;
  for (auto each = closing_.begin(); each != closing_.end();) {
    Link& link = *each++;
    if (!link.is_aborted && !link.is_receiving && accept_shortage_) continue;
    if (!link.is_aborted && link.is_receiving && link.in_.has_packet()) {
      start_polling(link);
      continue;
    }
    if (!link.is_halted()) continue;
    if (link.has_peer_left_) link.explain_departure();
    // Before the application hears that its buffers are free, since the peer checks `attention`
    // after it has read a buffer.
    if (link.is_receiving) link.in_.segment()->attention.store(RingSegment::kReaderGone);
    context_.owner.link_down(link);
    destroy(link);
    ++reaped;
  }
  return reaped;
}

unsigned Transport::poll() noexcept {
  struct {
    bool deliver(Link& link, const Packet& packet) {
      return owner.deliver(link, {&packet, 1}) != 0;
    }
    LinkOwner& owner;
  } sink{context_.owner};
  return poll(sink, false);
}

void Transport::start_polling(Link& link) noexcept {
  if (link.watch_ == Link::PollState::parked) polled_.push_back(&link);
  if (link.watch_ >= Link::PollState::asked) link.in_.segment()->attention.store(0);
  link.watch_ = Link::PollState::busy;
}

void Transport::ask_for_attention(Link& link) noexcept {
  link.in_.segment()->attention.store(1U + link.doorbell_bit_);
  link.watch_ = Link::PollState::asked;
}

void Transport::answer_doorbell() noexcept {
  for (uint64_t bits = doorbell_->bits.exchange(0); bits != 0; bits &= bits - 1)
    for (Link& link : links_[std::countr_zero(bits)])
      if (link.is_receiving && link.in_.has_packet()) start_polling(link);
}

void Transport::signal_space(Link& link) noexcept {
  link.in_.segment()->wants_space.store(0);
  link.wake_peer();
}

// We have cleared the peer's `sleeping`, so nobody else will wake it if this fails.
void Transport::wake(Link& link) noexcept {
  link.owes_wakeup_ = bootstrap_ && !bootstrap_->wake(link.remote, link.route_);
  if (!link.owes_wakeup_) return;
  owes_wakeups_ = true;
  ++context_.stats.shortage_retries;
  if (link.peer_doorbell_ != nullptr) link.peer_doorbell_->sleeping.store(1);
}

void Transport::tick() noexcept {
  skips_hellos_ = false;
  for (auto each = connecting_.begin(); each != connecting_.end() && !skips_hellos_;)
    retry_hello(*each++);
  if (!pending_.empty() || accept_shortage_) accept_pending();
  if (std::exchange(owes_wakeups_, false))
    each_link([](Link& link) {
      if (std::exchange(link.owes_wakeup_, false)) link.wake_peer();
    });

  std::erase_if(polled_, [](Link* link) {
    if (link->watch_ == Link::PollState::busy) {
      link->watch_ = Link::PollState::quiet;
    } else if (link->watch_ == Link::PollState::quiet) {
      ask_for_attention(*link);
    } else if (link->in_.segment()->knows_doorbell.load() != 0 && !link->in_.has_packet()) {
      link->watch_ = Link::PollState::parked;
    }
    return link->watch_ == Link::PollState::parked;
  });
}

void Transport::request_wakeups() noexcept {
  doorbell_->sleeping.store(1);
  if (asked_at_ && context_.clock.now() - *asked_at_ > kStoreLatency) asked_at_.reset();
  for (Link* link : polled_) {
    if (link->watch_ == Link::PollState::asked) continue;
    ask_for_attention(*link);
    asked_at_ = context_.clock.now();
  }
}

bool Transport::has_packets() const noexcept {
  return doorbell_->bits.load() != 0 || !closing_.empty() ||
         std::ranges::any_of(polled_, [](const Link* link) { return link->in_.has_packet(); });
}

// `wants_space` is set here and not in `request_wakeups`, because the poll between the two may be
// the one that found a ring full.
bool Transport::can_sleep() noexcept {
  // That poll may also have admitted a peer, which has not been asked to wake us.
  bool is_idle = !has_packets() && std::ranges::all_of(polled_, [](const Link* link) {
    return link->watch_ == Link::PollState::asked;
  });
  each_link([&](Link& link) {
    if (!std::exchange(link.blocked_, false)) return;
    if (link.out_.segment()->wants_space.exchange(1) == 0) asked_at_ = context_.clock.now();
    if (link.out_.refresh()) is_idle = false;
  });
  return is_idle;
}

bool Transport::describe_copy(size_t size, fi_keel_copy_choice& choice) const noexcept {
  static_assert(FI_KEEL_COPY_METHODS == kCopyMethods);
  choice.method = context_.settings.single_copy == SingleCopy::on
                      ? FI_KEEL_COPY_SINGLE
                      : static_cast<fi_keel_copy_method>(chooser_.best(size));
  for (size_t method = 0; method < kCopyMethods; ++method)
    choice.nanoseconds[method] =
        chooser_.nanos_per_byte(size, static_cast<CopyMethod>(method)) * static_cast<double>(size);
  return true;
}

}  // namespace keel::shm

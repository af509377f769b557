// Finding a link. A round tries each transport in turn, and a round that fails may be repeated.
#include "association/associations.h"
#include "base/assert.h"
#include "base/log.h"
#include "base/retry.h"
#include "base/shortage.h"

namespace keel::association {
namespace {

// A client may start before its server.
constexpr Nanos kServicePatience = 10 * kSecond;
// A firewall that stops the later transport for one peer is likely to do so for the next.
constexpr Nanos kFirewallMemory = 60 * kSecond;

void begin_round(Search& search) {
  search.first_transport = 0;
  search.passed_over = {};
  search.met_silence = search.has_skipped = false;
}

// A transport may accept peers during `connect`, which may give this association a link or end it.
bool still_seeks(const Association& association) {
  return association.link == nullptr &&
         (association.state == State::connecting || association.state == State::recovering);
}

}  // namespace

void add_reason(std::string& reasons, std::string_view reason) {
  reasons.append(reasons.empty() ? "" : ", and ").append(reason);
}

void Associations::connect(Association& association) noexcept {
  if (association.link != nullptr || association.state == State::lost) return;
  try {
    make_connection(association);
  } catch (const std::bad_alloc&) {
    return user.lacked_memory();
  }
  if (LinkBudget::is_waiting(association) || clock.coarse_now() < association.search().next_try)
    return;
  const bool was_pressed = budget_.is_pressed();
  attempt(association, false);
  // Making room looks at every link, so only the first waiting peer does it before the next tick.
  if (!was_pressed && budget_.is_pressed()) share_out_room();
}

void Associations::make_connection(Association& association) const {
  if (association.connection) return;
  association.connection = std::make_unique<Connection>(association);
  if (!std::exchange(association.was_sought, true))
    association.search().service_deadline = clock.coarse_now() + kServicePatience;
}

void Associations::want_link(Association& association) noexcept {
  if (association.state == State::idle) {
    association.own_id = ++last_id_;
    user.begin_afresh(association);
  }
  if (association.state != State::recovering) association.enter(State::connecting);
}

void Associations::attempt(Association& association, bool has_waited) noexcept {
  want_link(association);
  user.connecting(association);
  try {
    open_link(association, has_waited);
  } catch (...) {
    if (still_seeks(association))
      round_failed(association, current_error(),
                   association.search().evidence.value_or(Fate::failed));
  }
}

const Transport* Associations::other_way(const Association& association,
                                         size_t slot) const noexcept {
  size_t last = transports.size() - 1;
  while (transports[last].driver->has_only_rails()) --last;
  const auto& [driver, transport] = transports[last];
  const bool leads_there = last > slot && transport && !driver->only_introduces() &&
                           transport->obstacle(association.address).empty();
  return leads_there && association.search().may_skip && clock.coarse_now() >= no_skips_until_
             ? transport.get()
             : nullptr;
}

bool Associations::overflows(const Association& association, size_t slot) const noexcept {
  const Transport* other = other_way(association, slot);
  return other != nullptr && (association.link != nullptr || other->takes_overflow());
}

Error Associations::lack_of_room() const noexcept {
  return Error::formatted(FI_EHOSTUNREACH,
                          "all %zu queue pairs of the budget are in use (FI_KEEL_MAX_QPS)",
                          budget_.quota->limit);
}

std::string Associations::why_skipped(const Association& association, size_t slot) const {
  const Transport& transport = *transports[slot].transport;
  if (transport.quota() != nullptr && !budget_.has_room() && overflows(association, slot))
    return lack_of_room().text();
  return std::string(other_way(association, slot) != nullptr
                         ? transport.expected_silence(association.address)
                         : "");
}

void Associations::open_link(Association& association, bool has_waited) {
  const Address address = association.address;
  Search& search = association.search();
  if (address.id != 0 && address.has(Address::kKeyed) != self.has(Address::kKeyed))
    throw Error(FI_EKEYREJECTED, "only one of the two endpoints has an auth_key");
  // The peer's link broke before its hello brought a ticket, so only the peer can make the next.
  if (const Outage* outage = association.outage(); outage != nullptr && outage->follows_break &&
                                                   !address.has_secret() &&
                                                   !address.has(Address::kNamed))
    return wait_out(association, outage->cause);
  std::string reasons = search.passed_over ? search.passed_over.text() : "";
  int code = search.passed_over.code() == FI_ECONNREFUSED ? FI_ECONNREFUSED : FI_EHOSTUNREACH;
  if (search.first_transport == 0) search.evidence.reset();
  for (size_t index = search.first_transport; index < transports.size(); ++index) {
    const TransportSlot& slot = transports[index];
    if (slot.driver->has_only_rails()) continue;
    std::string obstacle = slot.obstacle(address);
    if (obstacle.empty() && association.has_begun() &&
        association.can_break != (slot.transport->can_break()))
      obstacle = format("the two did not meet by %s", slot.driver->title());
    if (obstacle.empty() && !has_waited) {
      obstacle = why_skipped(association, index);
      search.has_skipped |= !obstacle.empty();
    }
    if (!obstacle.empty()) {
      add_reason(reasons, obstacle);
      continue;
    }
    const LinkQuota* quota = slot.transport->quota();
    if (quota != nullptr && !has_waited && !budget_.has_room()) return budget_.wait(association);
    try {
      association.history.has_other_way = overflows(association, index);
      Link& link = slot.transport->connect(address, association.history);
      link.why_chosen = std::move(reasons);
      return attach(association, static_cast<uint8_t>(index), link);
    } catch (const Unreachable& error) {
      // A peer that has gone may have left us a link, with messages in it.
      if (!still_seeks(association)) return;
      add_reason(reasons, error.what());
      // This transport has not even tried, so the evidence from the others stands.
      if (error.fate == Fate::unknown && error.code() == FI_EHOSTUNREACH) continue;
      code = error.code();
      error.fate == Fate::cut_off ? void(search.met_silence = true)
                                  : void(search.evidence = error.fate);
    } catch (const Error& error) {
      // The transport has found that its limit is lower than it thought.
      if (quota == nullptr || !is_shortage(error) || quota->may_connect()) throw;
      if (!overflows(association, index)) return budget_.wait(association);
      add_reason(reasons, error.what());
      search.has_skipped = true;
    }
  }
  throw Error(code, reasons);
}

void Associations::attach(Association& association, uint8_t slot, Link& link) noexcept {
  KEEL_ASSERT(association.link == nullptr);
  want_link(association);
  LinkBudget::forget(association);
  link.owner = &association;
  association.link = &link;
  association.transport = slot;
  user.start_polling(*transports[slot].transport);
  if (link.state == Link::State::ready) link_ready(link);
}

void Associations::link_ready(Link& link) noexcept {
  Association& association = owner_of(link);
  if (link.rail != 0) return association.rails()->link_ready(link);
  if (&link != association.link)
    return association.link->cut({FI_ESHUTDOWN, "a faster link takes over"});
  LinkHistory& history = association.history;
  history.generation = history.generation % UINT8_MAX + 1;
  if (link.reached_at != Ip()) history.reached_at = link.reached_at;
  begin_round(association.search());
  if (!std::exchange(association.search().may_skip, true) &&
      other_way(association, association.transport) != nullptr)
    no_skips_until_ = clock.coarse_now() + kFirewallMemory;
  if (unsigned work = 0; advance(association, work)) user.advance_soon(association);
}

uint8_t Associations::last_transport(const Association& association) const noexcept {
  auto slot = static_cast<uint8_t>(transports.size() - 1);
  while (slot > association.transport &&
         !(transports[slot].transport &&
           transports[slot].transport->obstacle(association.address).empty()))
    --slot;
  return slot;
}

// For a link that has failed. Returns whether a later transport will be tried.
bool Associations::pass_over(Association& association, const Error& cause, Fate fate) noexcept {
  Search& search = association.search();
  // A service may lack this transport, or not be there yet. A service that is starting could be
  // found at a slower transport by chance, so slower ones are tried only in the first round and
  // after `service_deadline`.
  const bool may_lack_it =
      cause.code() == FI_ECONNREFUSED && association.address.id == 0 &&
      (!search.has_awaited_service || clock.coarse_now() >= search.service_deadline);
  if ((fate != Fate::cut_off && cause.code() != FI_EHOSTUNREACH && !may_lack_it) ||
      last_transport(association) == association.transport)
    return false;
  search.first_transport = association.transport + 1;
  search.passed_over = cause;
  search.met_silence |= fate == Fate::cut_off;
  return true;
}

// The link has gone before the peer's hello came, so nothing has been lost with it.
void Associations::attempt_ended(Association& association, const Link& link) noexcept {
  association.search().has_skipped |= link.is_turned_away;
  const Fate fate = link.is_turned_away ? Fate::unknown : association.search().fate_of(link);
  // The last transport's failure alone would hide why the faster ones were not used.
  const Error cause = link.why_chosen.empty() || is_shortage(link.failure)
                          ? link.failure
                          : Error::formatted(link.failure.code(), "%s, and %s",
                                             link.why_chosen.c_str(), link.failure.what());
  if (!pass_over(association, cause, fate))
    return round_failed(association, association.has_begun() ? link.failure : cause, fate);
  if (fate == Fate::cut_off) begin_outage(association, link.failure);
  connect(association);
}

void Associations::try_later(Association& association, const Error& cause) noexcept {
  log::debug([&] { return user.describe(association) + ": will be tried again: " + cause.what(); });
  Search& search = association.search();
  association.last_obstacle = cause;
  search.next_try =
      clock.coarse_now() + retry_pause(search.failures, self.id + association.address.id);
  search.failures += search.failures != UINT8_MAX ? 1 : 0;
  schedule(association, std::min(association.due, search.next_try));
}

void Associations::round_failed(Association& association, const Error& cause, Fate fate) noexcept {
  Search& search = association.search();
  if (search.has_skipped) {
    search.may_skip = false;
    begin_round(search);
    return connect(association);
  }
  if (is_shortage(cause)) {
    try_later(association, cause);
    return user.lacked_resource(association);
  }
  const bool met_silence = search.met_silence;
  const bool is_refusal = cause.code() == FI_ECONNREFUSED;
  begin_round(search);
  if (is_refusal && association.address.id == 0 && clock.coarse_now() < search.service_deadline) {
    search.has_awaited_service = true;
    return try_later(association, cause);
  }
  // After silence on one transport, a refusal by another that has never worked may be a firewall's.
  const bool may_be_firewall = is_refusal && met_silence && fate == Fate::unknown &&
                               association.address.id != 0 &&
                               (association.proven & 1U << association.transport) == 0;
  if (fate == Fate::cut_off || (met_silence && cause.code() == FI_EHOSTUNREACH) ||
      (may_be_firewall && association.has_begun()))
    return wait_out(association, cause);
  if (may_be_firewall) {
    forget(association);
    return user.out_of_reach(association, cause);
  }
  if (association.outage() == nullptr || !association.outage()->follows_break ||
      fate == Fate::closed)
    return lose(association, cause, fate);
  lose(association,
       {FI_ECONNRESET, is_refusal
                           ? "the link broke, and the peer's host says that its process has ended"
                           : "the link broke, and the peer refuses another; its log says why"},
       Fate::failed);
}

}  // namespace keel::association

#include "association/rails.h"

#include "association/associations.h"

namespace keel::association {
namespace {

// In Settings::stripe_unit: so much must have been read before a rail is opened.
constexpr size_t kLeastDemand = 1024;
// In Settings::stripe_unit: so much must have been read on a rail before its rate is judged.
constexpr size_t kLeastMeasured = 128;
// The pause after an attempt to open a rail could not even be begun.
constexpr Nanos kShortagePause = 2 * kSecond;
constexpr size_t kMostOffered = 32;
// Twice the transfers that a peer's credit allows.
constexpr size_t kMostKeys = 1 << 13;

}  // namespace

// A server gets no rails: its clients are not trusted with the keys, nor with its descriptors.
std::unique_ptr<Rails> Rails::make(Association& association) {
  const Associations& owner = *association.owner;
  const Link& link = *association.link;
  if (owner.max_rails == 1 || !link.caps.can_break || !link.caps.direct_read ||
      owner.self.has(Address::kNamed) || link.remote.has(Address::kNamed))
    return {};
  std::vector<Route> candidates;
  for (size_t slot = 0; slot < owner.transports.size(); ++slot)
    if (const auto& transport = owner.transports[slot].transport)
      for (const RailAddress& address : transport->rail_addresses(link))
        if (candidates.size() < kMostOffered)
          candidates.push_back({static_cast<uint8_t>(slot), address});
  if (candidates.empty() && !link.caps.may_gain_by_streams) return {};
  return std::unique_ptr<Rails>(new Rails(association, std::move(candidates)));
}

Rails::Rails(Association& association, std::vector<Route> candidates)
    : association_(association),
      striper_(*association.link, association.owner->clock, association.owner->stripe_unit),
      candidates_(std::move(candidates)) {}

void Rails::stop() noexcept {
  is_stopped_ = true;
  while (striper_.rails.size() > 1) close(striper_.rails.back());
  served_.close_all();
  count();
}

void Rails::count() noexcept {
  Associations& owner = *association_.owner;
  const size_t own = striper_.rails.size() - 1;
  owner.stats.rails += own - std::exchange(counted_own_, own);
  owner.served_rails += served_.count() - std::exchange(counted_served_, served_.count());
}

Direct Rails::read(LocalBuffer to, RemoteBuffer from, uint64_t number, void* request) noexcept {
  note_demand(to.size);
  try {
    striper_.add(to, from, number, trial_.in_use(), request);
  } catch (const std::bad_alloc&) {
    return association_.link->direct->read(to, from, request);
  }
  return advance(request) ? Direct::refused : Direct::started;
}

bool Rails::should_read(size_t size) noexcept {
  if (striper_.rails.size() == 1) note_demand(size);
  return striper_.rails.size() > 1;
}

void Rails::forget(uint64_t number) noexcept {
  for (Rail& rail : striper_.rails) rail.keys.erase(number);
}

bool Rails::share(uint64_t number, LocalBuffer buffer, bool may_lend) noexcept {
  try {
    served_.share(number, buffer, may_lend);
  } catch (const std::bad_alloc&) {
    // The ordered link then carries the whole buffer.
  }
  return flush();
}

double Rails::rate_of(size_t route) const noexcept {
  double sum = 0;
  for (const Rail& rail : striper_.rails) sum += rail.route == route ? rail.rate() : 0;
  return sum;
}

bool Rails::piece_finished(const Link& link, const void* token) noexcept {
  const Rail* rail = striper_.find(link);
  const uint64_t before = rail != nullptr ? rail->carried : 0;
  if (rail == nullptr || !striper_.finish(link, token)) return false;
  bytes_read_ += rail->carried - before;
  if (link.rail != 0) {
    association_.owner->stats.rail_bytes += rail->carried - before;
    Route& route = routes_[rail->route];
    // The first pieces may have passed in the burst that a rate limit allows.
    route.has_new_rate = rail->carried >= kLeastMeasured * association_.owner->stripe_unit;
    if (route.has_new_rate) route.best_rate = std::max(route.best_rate, rate_of(rail->route));
  }
  advance();
  return true;
}

// Starts pieces and reports the reads that have ended. If the read for `starting` has ended, it
// returns true instead of reporting that one.
bool Rails::advance(const void* starting) noexcept {
  Associations& owner = *association_.owner;
  bool has_ended = false;
  // Once the endpoint is closing, the application may have freed the buffers.
  if (association_.can_copy() && !owner.closing_since) striper_.deal();
  while (const std::optional<Striper::Ended> read = striper_.take_ended()) {
    const bool are_all_up = std::ranges::all_of(striper_.rails, [](const Rail& rail) {
      return rail.stream == 0 || rail.link.state == Link::State::ready;
    });
    if (read->is_whole && are_all_up)
      trial_.record(read->streams, read->size, read->elapsed, owner.clock.coarse_now());
    read->request == starting ? void(has_ended = true)
                              : owner.user.read_ended(read->request, read->is_whole);
  }
  return has_ended;
}

void Rails::note_demand(size_t size) noexcept {
  demand_ += size;
  demanded_at_ = association_.owner->clock.coarse_now();
  adjust(demanded_at_);
}

// Opens and closes rails until each route has the streams that are wanted.
void Rails::adjust(Nanos time) noexcept {
  const Associations& owner = *association_.owner;
  if (demand_ < kLeastDemand * owner.stripe_unit || is_stopped_ || owner.closing_since) return;
  if (!std::exchange(has_asked_, true)) {
    wants_offer_ = true;
    flush_soon();
  }
  if (routes_.empty()) return;
  if (association_.link->caps.may_gain_by_streams) {
    // A cable that is down keeps its part of the limit.
    const auto cables = static_cast<size_t>(std::ranges::count(routes_, true, &Route::is_proven));
    trial_.consider(time, static_cast<unsigned>(most_ / cables));
  }
  for (auto each = striper_.rails.begin(); each != striper_.rails.end();)
    if (Rail& rail = *each++; rail.stream >= trial_.wanted() && rail.pieces.empty()) close(rail);
  for (unsigned stream = 0; stream < trial_.wanted(); ++stream) {
    for (size_t route = 0; route < routes_.size(); ++route) {
      const auto has = [&](unsigned wanted, Link::State least) {
        return std::ranges::any_of(striper_.rails, [&](const Rail& rail) {
          return rail.route == route && rail.stream == wanted && rail.link.state >= least;
        });
      };
      if (time >= routes_[route].next_try && striper_.rails.size() < most_ &&
          owner.stats.rails < kMostOfEndpoint && !has(stream, Link::State::connecting) &&
          (stream == 0 || has(0, Link::State::ready)))
        open(route, stream, time);
    }
  }
}

void Rails::open(size_t route, unsigned stream, Nanos time) noexcept {
  Associations& owner = *association_.owner;
  Route& way = routes_[route];
  Transport& transport = *owner.transports[way.slot].transport;
  uint8_t& number = association_.history.last_rail;
  do {
    number = number % UINT8_MAX + 1;
  } while (std::ranges::any_of(striper_.rails,
                               [&](const Rail& rail) { return rail.link.rail == number; }));
  Link* link = nullptr;
  try {
    link = &transport.connect_rail(association_.address, {way.own.ip, way.peer, number});
    striper_.rails.push_back({*link, route, stream});
    link->owner = &association_;
  } catch (...) {
    if (link != nullptr) link->discard();
    way.next_try = time + kShortagePause;
  }
  if (link != nullptr) owner.user.start_polling(transport);
  count();
}

void Rails::close(Rail& rail) noexcept {
  std::erase_if(suspects_, [&](const Suspect& each) { return each.link == &rail.link; });
  rail.link.discard();
  striper_.remove(rail);
  count();
}

bool Rails::admit() {
  const Associations& owner = *association_.owner;
  served_.reserve();
  return !is_stopped_ && !owner.closing_since && served_.count() + 1 < kMostRails &&
         owner.served_rails < kMostOfEndpoint;
}

void Rails::adopt(Link& link) noexcept {
  link.owner = &association_;
  served_.adopt(link);
  count();
}

void Rails::link_ready(Link& link) noexcept {
  const Rail* rail = striper_.find(link);
  if (rail == nullptr) {
    served_.renew();
    return flush_soon();
  }
  Route& route = routes_[rail->route];
  route.is_proven = true;
  route.up_since = association_.owner->clock.coarse_now();
  ++association_.owner->stats.rails_opened;
  advance();
}

// A peer that leaves its ordered link resets its rails, so only silence points to a cable.
void Rails::link_down(Link& link) noexcept {
  if (served_.close(link)) return count();
  fail(*striper_.find(link), link.failure.what(), link.failure.code() == FI_EHOSTUNREACH,
       association_.owner->clock.coarse_now());
}

// Addresses that share a subnet belong together. If the ordered link goes through a router, the
// rails probably do too, and identical hosts list their addresses in the same order.
void Rails::pair_routes(std::span<const Ip> theirs, size_t most) {
  const Link& link = *association_.link;
  std::vector<Ip> left(theirs.begin(), theirs.end());
  std::vector<Route> routes{{association_.transport, {}, link.reached_at, true}};
  for (const bool needs_subnet : {true, false}) {
    for (const Route& candidate : candidates_) {
      const auto partner = std::ranges::find_if(left, [&](const Ip& ip) {
        return needs_subnet ? is_in_subnet(ip, candidate.own.ip, candidate.own.netmask)
                            : candidate.own.may_be_routed;
      });
      const auto is_taken = [&](const Route& each) { return each.own.ip == candidate.own.ip; };
      if (partner == left.end() || std::ranges::any_of(routes, is_taken)) continue;
      routes.push_back({candidate.slot, candidate.own, *partner});
      left.erase(partner);
    }
  }
  routes_ = std::move(routes);
  most_ = std::clamp<size_t>(most, 1, association_.owner->max_rails);
}

void Rails::on_packet(const Packet& packet) {
  const Nanos time = association_.owner->clock.coarse_now();
  if (packet.header.kind == static_cast<uint8_t>(Control::rail_keys)) {
    if (packet.size % sizeof(RailKey) != 0) return association_.reject("malformed keys for rails");
    for (size_t offset = 0; offset < packet.size; offset += sizeof(RailKey)) {
      RailKey key;
      std::memcpy(&key, packet.payload + offset, sizeof key);
      for (Rail& rail : striper_.rails)
        if (rail.link.rail == key.rail && key.rail != 0 && rail.keys.size() < kMostKeys)
          rail.keys.emplace(packet.header.tag, key.buffer);
    }
    return void(advance());
  }
  Ip theirs[kMostOffered];
  if (packet.size % sizeof(Ip) != 0 || packet.size > sizeof theirs)
    return association_.reject("a malformed offer of rails");
  if (packet.size != 0) std::memcpy(theirs, packet.payload, packet.size);
  if (routes_.empty()) pair_routes({theirs, packet.size / sizeof(Ip)}, packet.header.tag);
  if ((packet.header.flags & kWantsOffer) != 0) {
    owes_offer_ = true;
    flush_soon();
  } else {
    for (Suspect& suspect : suspects_) suspect.answered_at = suspect.answered_at.value_or(time);
  }
  adjust(time);
}

void Rails::flush_soon() noexcept {
  association_.on_link().has_rail_work = true;
  association_.owner->user.advance_soon(association_);
}

// Sends nothing in a drain, because `drain` must be the link's last packet.
bool Rails::flush() noexcept {
  if (association_.state != State::ready) return true;
  Ip own[kMostOffered];
  std::ranges::transform(candidates_, own, [](const Route& each) { return each.own.ip; });
  for (bool* is_due : {&owes_offer_, &wants_offer_}) {
    const uint8_t flags = is_due == &wants_offer_ ? kWantsOffer : 0;
    if (*is_due && !association_.send_uncounted(
                       control_header(Control::rail_offer, association_.owner->max_rails, flags),
                       std::as_bytes(std::span(own, candidates_.size()))))
      return false;
    *is_due = false;
  }
  // Once the endpoint is closing, the application may have freed the buffers.
  return association_.owner->closing_since || served_.tell(association_);
}

std::vector<RailReport> Rails::describe() const {
  std::vector<RailReport> reports;
  for (const Rail& rail : striper_.rails)
    if (rail.link.state == Link::State::ready)
      reports.push_back({rail.link.rail == 0, rail.link.describe().route, rail.carried,
                         static_cast<double>(rail.carried) /
                             static_cast<double>(std::max<uint64_t>(bytes_read_, 1)),
                         rail.rate() * kSecond});
  return reports;
}

}  // namespace keel::association

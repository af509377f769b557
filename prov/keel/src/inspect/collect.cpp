#include "inspect/collect.h"

#include <map>
#include <set>

namespace keel::inspect {
namespace {

using Operation = Status::Operation;

// Of each queue, and of all pending operations.
constexpr size_t kMostOperations = 32;
constexpr size_t kMostRoutes = 1024;

HostName host_name(const char* name) {
  HostName host{};
  std::string_view(name).copy(host.data(), host.size() - 1);
  return host;
}

uint64_t id_of_source(const void* peer) {
  return peer != nullptr ? static_cast<const proto::Peer*>(peer)->address.id : 0;
}

class Collector {
 public:
  Collector(core::Worker& worker, const Question& question)
      : worker_(worker), question_(question) {}

  Status collect() {
    for (const bool is_tagged : {true, false}) add_queues(is_tagged);
    add_peers();
    // What has no room in the list may be with any peer.
    if (is_cut_short_ || std::max(transfers_, sends_) > kMostOperations) add({});
    add_directory();
    for (const auto& [key, route] : routes_) status_.routes.push_back(route);

    Status::Summary& own = status_.summary;
    const Stats& stats = worker_.stats();
    const Clock& clock = worker_.protocols().clock;
    own.id = worker_.address().id;
    own.is_probing = worker_.protocols().rx.has_missed_peek() ? 1 : 0;
    own.time = clock.now();
    own.away = clock.coarse_now() - worker_.last_called();
    own.waited = worker_.wait_meter().waited();
    own.worked = worker_.wait_meter().worked();
    own.computed_beside = std::max<Nanos>(worker_.wait_meter().computed_beside(), 0);
    own.traffic.messages_sent = stats.messages_sent;
    own.traffic.messages_received = stats.messages_received;
    own.traffic.bytes_sent += worker_.peers().bytes_of_departed().sent;
    own.traffic.bytes_received += worker_.peers().bytes_of_departed().received;
    own.rma_operations = stats.rma_operations;
    own.peers_failed = stats.peers_failed;
    own.outages_survived = stats.outages_survived;
    own.peer_count = worker_.peers().size();
    return std::move(status_);
  }

 private:
  void add(const Operation& operation) {
    status_.operations.push_back(operation);
    involved_.insert(operation.peer);
  }

  // MPICH keeps buffers posted for its own messages, which are no sign that it waits.
  void add_queues(bool is_tagged) {
    proto::Rx::Queues& queues = worker_.protocols().rx.queues(is_tagged);
    auto& posted = queues.posted.all();
    size_t count = 0;
    for (auto each = posted.rbegin(); each != posted.rend(); ++each) {
      if ((static_cast<proto::Request&>(*each).flags & FI_MULTI_RECV) != 0) continue;
      is_cut_short_ |= count == kMostOperations;
      if (count++ == kMostOperations) break;
      const match::Pattern& wanted = each->pattern;
      add({id_of_source(wanted.source), wanted.tag, wanted.ignore, Operation::receive, is_tagged});
    }
    count = 0;
    queues.unexpected.each([&](const match::Unexpected& message) {
      if (count++ < kMostOperations)
        add({id_of_source(message.source), message.tag, 0, Operation::unexpected, is_tagged});
    });
  }

  // One of each kind is enough for a peer. An inject that is refused has no request.
  void add_pending(core::PeerEntry& peer) {
    std::optional<Operation> send;
    bool has_transfer = peer.flow.is_waiting() || (peer.link != nullptr && peer.holds_us_up() &&
                                                   !peer.rendezvous.is_active());
    peer.each_request([&](const proto::Request& request) {
      if (request.state != proto::RequestState::awaiting_cts ||
          request.kind() != proto::Kind::message) {
        has_transfer = true;
      } else if (!send) {
        send = {peer.address.id, request.header.tag, 0, Operation::send,
                (request.flags & FI_TAGGED) != 0};
      }
    });
    if (has_transfer && transfers_++ < kMostOperations)
      add({peer.address.id, 0, 0, Operation::transfer});
    if (send && sends_++ < kMostOperations) add(*send);
  }

  void add_peers() {
    const uint32_t second = proto::Rx::second_of(worker_.protocols().clock.coarse_now());
    const core::WaitMeter& meter = worker_.wait_meter();
    std::vector<core::PeerEntry*> chosen;
    for (core::PeerEntry& peer : worker_.peers().all()) {
      status_.summary.traffic.bytes_sent += peer.bytes.sent;
      status_.summary.traffic.bytes_received += peer.bytes.received;
      if (peer.address.id == 0) continue;
      add_pending(peer);
      add_routes(peer, trouble_of(peer, second));
      chosen.push_back(&peer);
    }
    const auto last =
        chosen.begin() + std::min<ptrdiff_t>(std::ssize(chosen), question_.most_peers);
    std::ranges::partial_sort(chosen, last, std::greater(), [&](core::PeerEntry* peer) {
      return std::tuple(involved_.contains(peer->address.id), trouble_of(*peer, second),
                        peer->has_unarrived(), meter.waited_for(peer->address.id),
                        peer->bytes.sent + peer->bytes.received);
    });
    chosen.erase(last, chosen.end());
    for (core::PeerEntry* peer : chosen) {
      status_.peers.push_back({peer->address.id,
                               host_name(peer->identity.host),
                               peer->identity.pid,
                               peer->identity.rank,
                               {peer->flow.envelopes_spent(), peer->flow.envelopes_arrived(),
                                peer->bytes.sent, peer->bytes.received},
                               meter.waited_for(peer->address.id),
                               trouble_of(*peer, second)});
      if (worker_.peers().index_of(*peer) == FI_ADDR_NOTAVAIL) add_contact(peer->address);
    }
  }

  void add_contact(const Address& address) {
    status_.contacts.push_back(Contact::of(address, worker_.address(), worker_.auth_key()));
  }

  // Every rank of MPICH has all addresses. If each sent them, a look would cost the job's square.
  void add_directory() {
    const uint64_t self = worker_.address().id;
    std::vector<Address> addresses = worker_.peers().addresses();
    std::erase_if(addresses, [&](const Address& each) { return each.id == 0 || each.id == self; });
    uint64_t& digest = status_.summary.directory = mix(self);
    for (const Address& each : addresses) digest += mix(each.id);
    if (std::ranges::count(question_.known_directories, digest) == 0)
      for (const Address& each : addresses) add_contact(each);
  }

  Status::Route& route_for(const core::PeerEntry& peer, Status::Route::State state,
                           const LinkHealth& link) {
    const auto key =
        std::tuple(peer.identity.host, state, link.path, link.own_ip.bytes, link.peer_ip.bytes);
    Status::Route& route = routes_[key];
    route.host = host_name(peer.identity.host);
    route.own_ip = link.own_ip;
    route.peer_ip = link.peer_ip;
    route.path = static_cast<uint8_t>(link.path);
    route.state = state;
    return route;
  }

  Status::Route& add_link(const core::PeerEntry& peer, const Link& link, uint64_t payload) {
    const LinkHealth health = link.health();
    Status::Route& route = route_for(peer, Status::Route::up, health);
    route.bytes_received += health.bytes_received.value_or(payload);
    route.round_trip = std::max(route.round_trip, health.round_trip);
    if (route.least_round_trip == 0 || health.least_round_trip < route.least_round_trip)
      route.least_round_trip = health.least_round_trip;
    route.segments += health.segments;
    route.retransmissions += health.retransmissions;
    return route;
  }

  void add_routes(const core::PeerEntry& peer, Trouble trouble) {
    if (routes_.size() >= kMostRoutes || peer.identity.pid == 0 ||
        peer.address.id == worker_.address().id)
      return;
    if (trouble == Trouble::out_of_reach)
      route_for(peer, Status::Route::cut, {}).recoveries += peer.outages_survived;
    if (!peer.is_ready()) return;
    uint64_t on_ordered = peer.bytes.received;
    std::map<Status::Route*, double> speeds;
    double ordered_speed = 0;
    if (const association::Rails* rails = peer.rails()) {
      for (const association::Striper::Rail& rail : rails->all()) {
        if (&rail.link == peer.link) {
          ordered_speed = rail.rate();
        } else if (rail.link.state == Link::State::ready) {
          speeds[&add_link(peer, rail.link, rail.carried)] += rail.rate();
          on_ordered -= std::min(on_ordered, rail.carried);
        }
      }
      for (const RailRequest& unused : rails->left_out())
        route_for(peer, Status::Route::left_out, {FI_KEEL_PATH_FAILED, unused.from, unused.to});
    }
    Status::Route& ordered = add_link(peer, *peer.link, on_ordered);
    ordered.recoveries += peer.outages_survived;
    speeds[&ordered] += ordered_speed;
    for (const auto& [route, speed] : speeds)
      route->speed = std::max(route->speed, static_cast<uint64_t>(speed * kSecond));
  }

  core::Worker& worker_;
  const Question& question_;
  Status status_;
  // The peers of the operations that are listed.
  std::set<uint64_t> involved_;
  bool is_cut_short_ = false;
  size_t transfers_ = 0;
  size_t sends_ = 0;
  // An endpoint keeps each host's name once, so its address will do.
  using IpBytes = decltype(Ip::bytes);
  std::map<std::tuple<const char*, Status::Route::State, fi_keel_path, IpBytes, IpBytes>,
           Status::Route>
      routes_;
};

}  // namespace

Status collect_status(core::Worker& worker, const Question& question) {
  return Collector(worker, question).collect();
}

}  // namespace keel::inspect

#include "info/job/job.h"

#include <numeric>

#include "base/whoami.h"

namespace keel::info::job {
namespace {

double seconds_of(Nanos span) { return static_cast<double>(span) / kSecond; }

// A counter restarts from 0 with each new link, so it may fall.
uint64_t growth(uint64_t before, uint64_t after) { return after - std::min(before, after); }

class Builder {
 public:
  Builder(Job& job, const Endpoints& endpoints) : job_(job), endpoints_(endpoints) {}

  void build() {
    for (const auto& [id, endpoint] : endpoints_)
      for (const Status::Peer& peer : peers_of(endpoint->status)) {
        if (peer.pid != 0) hellos_[peer.id] = &peer;
        views_[{id, peer.id}] = &peer;
      }
    for (const auto& [id, endpoint] : endpoints_)
      if (endpoint->status) place_answering(id, endpoint->status->summary);
    for (const auto& [id, endpoint] : endpoints_)
      if (!endpoint->status) place_silent(id, *endpoint);
    number_members();
    for (const auto& [id, endpoint] : endpoints_)
      if (endpoint->status) add(id, *endpoint->status, endpoint->earlier);
    for (const auto& [ends, view] : views_) note_unarrived(ends.first, *view);
    for (Member& member : job_.members)
      std::stable_partition(member.awaited.begin(), member.awaited.end(),
                            [](const Operation& each) { return each.peer != kAnyMember; });
    for (auto& [key, route] : routes_) job_.routes.push_back(std::move(route));
  }

 private:
  static std::span<const Status::Peer> peers_of(const std::optional<Status>& status) {
    return status ? std::span(status->peers) : std::span<const Status::Peer>();
  }

  Index add_member(const std::string& host, pid_t pid, int rank) {
    Member& member = job_.members.emplace_back();
    member.host = host;
    member.pid = pid;
    member.number = rank;
    return by_pid_[{host, pid}] = job_.members.size() - 1;
  }

  void place_answering(uint64_t id, const Status::Summary& own) {
    const auto [place, is_new] = by_process_.try_emplace(own.process);
    if (is_new) place->second = add_member(own.host.data(), own.pid, own.rank);
    index_of_[id] = place->second;
    job_.mpi = std::max(job_.mpi, own.mpi);
    launched_ = std::max(launched_, own.ranks);
  }

  void place_silent(uint64_t id, const Endpoint& endpoint) {
    std::string host;
    pid_t pid = endpoint.local_pid;
    int rank = -1;
    if (const auto& own = endpoint.last_summary) {
      std::tie(host, pid, rank) = std::tuple(own->host.data(), own->pid, own->rank);
    } else if (const auto hello = hellos_.find(id); hello != hellos_.end()) {
      const Status::Peer& peer = *hello->second;
      std::tie(host, pid, rank) = std::tuple(peer.host.data(), peer.pid, peer.rank);
    } else {
      host = pid != 0 || !endpoint.contact
                 ? Whoami().host
                 : Address::from_bytes(endpoint.contact->address.data()).ip.text();
    }
    // Two containers may have one host name, and give their ranks one PID.
    const auto known = by_pid_.find({host, pid});
    if (pid != 0 && known != by_pid_.end()) {
      int& number = job_.members[known->second].number;
      if (number < 0 || rank < 0 || number == rank) {
        number = std::max(number, rank);
        index_of_[id] = known->second;
        return;
      }
    }
    Member& member = job_.members[index_of_[id] = add_member(host, pid, rank)];
    member.silence = endpoint.silence != Silence::none ? endpoint.silence : Silence::unresponsive;
    member.reason = endpoint.reason;
  }

  // A silent member of unknown rank gets the missing rank, if exactly one is missing. If none is
  // missing, the member is a second endpoint of a known rank, and is dropped.
  void number_members() {
    constexpr int kMostRanks = 1 << 24;
    std::vector<Member>& members = job_.members;
    std::set<int> ranks;
    job_.has_ranks = true;
    for (const Member& member : members)
      if (member.number >= 0 ? !ranks.insert(member.number).second : member.has_answered())
        job_.has_ranks = false;
    job_.has_ranks = job_.has_ranks && !ranks.empty();
    for (int rank = 0; job_.has_ranks && rank < std::min(launched_, kMostRanks); ++rank)
      if (!ranks.contains(rank)) job_.missing_ranks.push_back(rank);
    const bool are_all_known = job_.has_ranks && launched_ > 0 && job_.missing_ranks.size() <= 1;

    std::vector<Index> order(members.size());
    std::iota(order.begin(), order.end(), 0);
    if (const auto unknown = std::ranges::find(members, -1, &Member::number);
        are_all_known && !job_.missing_ranks.empty() && unknown != members.end())
      unknown->number = std::exchange(job_.missing_ranks, {}).front();
    job_.is_complete = are_all_known && job_.missing_ranks.empty();
    if (are_all_known) std::erase_if(order, [&](Index each) { return members[each].number < 0; });
    std::ranges::sort(order, {}, [&](Index each) {
      const Member& member = members[each];
      return std::tuple(job_.has_ranks ? static_cast<unsigned>(member.number) : 0,
                        std::string_view(member.host), member.pid);
    });

    std::vector<Member> sorted;
    std::vector<Index> new_place(members.size(), kAnyMember);
    std::set<std::string> hosts;
    for (const Index each : order) {
      new_place[each] = sorted.size();
      Member& member = sorted.emplace_back(std::move(members[each]));
      if (!job_.has_ranks) member.number = static_cast<int>(new_place[each]);
      if (member.pid != 0) hosts.insert(member.host);
    }
    members = std::move(sorted);
    job_.host_count = hosts.size();
    for (auto& [id, index] : index_of_) index = new_place[index];
  }

  Index member_for(uint64_t id) const {
    const auto found = index_of_.find(id);
    return found != index_of_.end() ? found->second : kAnyMember;
  }

  void add(uint64_t id, const Status& status, const std::optional<Status>& earlier) {
    const Index index = member_for(id);
    Member& member = job_.members[index];
    const Status::Summary& own = status.summary;
    member.total.messages_sent += own.traffic.messages_sent;
    member.total.messages_received += own.traffic.messages_received;
    member.total.bytes_sent += own.traffic.bytes_sent;
    member.total.bytes_received += own.traffic.bytes_received;
    member.rma_operations += own.rma_operations;
    member.peers_failed = std::max(member.peers_failed, own.peers_failed);
    member.outages_survived += own.outages_survived;
    member.is_probing = member.is_probing || own.is_probing != 0;
    job_.lacks_flows = job_.lacks_flows || status.peers.size() < own.peer_count;
    for (const Status::Operation& each : status.operations)
      (each.kind == Status::Operation::unexpected ? member.unexpected : member.awaited)
          .push_back({each.kind, member_for(each.peer), each.has_tag != 0, each.tag, each.ignore,
                      own.mpi});

    // Open MPI also polls an endpoint for windows, which is idle while messages flow on the other.
    const auto weight = std::pair(own.mpi, own.traffic.messages_received + own.rma_operations);
    const auto [main, is_first] = main_weights_.try_emplace(index, weight);
    const bool is_main = is_first || weight > main->second;
    main->second = std::max(main->second, weight);
    member.seconds_away =
        is_first ? seconds_of(own.away) : std::min(member.seconds_away, seconds_of(own.away));

    const bool has_rates = earlier && own.time > earlier->summary.time;
    const Status& before = has_rates ? *earlier : status;
    const double seconds = has_rates ? seconds_of(own.time - before.summary.time) : 1;
    const auto rate = [&](uint64_t from, uint64_t to) {
      return static_cast<double>(growth(from, to)) / seconds;
    };
    const auto share = [&](Nanos from, Nanos to) {
      return std::clamp(seconds_of(to - from) / seconds, 0.0, 1.0);
    };
    const Status::Summary& old = before.summary;
    member.has_moved |= own.traffic != old.traffic || own.rma_operations != old.rma_operations;
    member.messages_per_second += rate(old.traffic.messages_sent + old.rma_operations,
                                       own.traffic.messages_sent + own.rma_operations);
    member.sent_per_second += rate(old.traffic.bytes_sent, own.traffic.bytes_sent);
    member.received_per_second += rate(old.traffic.bytes_received, own.traffic.bytes_received);
    if (has_rates && is_main)
      member.shares = {share(old.waited, own.waited), share(old.worked, own.worked),
                       share(old.computed_beside, own.computed_beside)};

    std::map<uint64_t, const Status::Peer*> old_peers;
    for (const Status::Peer& peer : before.peers) old_peers[peer.id] = &peer;
    const Status::Peer fresh;
    for (const Status::Peer& peer : status.peers) {
      const Index other = member_for(peer.id);
      if (other == kAnyMember) continue;
      // A peer that a truncated list left out has unknown earlier counts, so it gets no rates.
      const Status::Peer& was = old_peers.contains(peer.id)            ? *old_peers[peer.id]
                                : before.peers.size() < old.peer_count ? peer
                                                                       : fresh;
      job_.members[other].troubles.insert(peer.trouble);
      if (const double part = share(was.waited_for, peer.waited_for); is_main && part > 0)
        member.shares->waiting_for[other] = part;
      add_flow(id, peer.id,
               {peer.traffic.messages_sent, peer.traffic.bytes_sent,
                rate(was.traffic.bytes_sent, peer.traffic.bytes_sent)});
      add_flow(peer.id, id,
               {peer.traffic.messages_received, peer.traffic.bytes_received,
                rate(was.traffic.bytes_received, peer.traffic.bytes_received)});
    }
    add_routes(member.host, status, before, seconds);
  }

  // Takes the larger of both ends' counts: a message counts at both, but RMA at one end only.
  void add_flow(uint64_t from, uint64_t to, const Flow& seen) {
    if (seen.messages == 0 && seen.bytes == 0) return;
    Flow& counted = flows_[{from, to}];
    Flow& sum = job_.members[member_for(from)].sent_to[member_for(to)];
    const auto raise = [&]<class Number>(Number Flow::*field) {
      const Number more = std::max(seen.*field, counted.*field) - counted.*field;
      counted.*field += more;
      sum.*field += more;
    };
    raise(&Flow::messages);
    raise(&Flow::bytes);
    raise(&Flow::bytes_per_second);
  }

  // A message that was sent before the first look, and has yet to arrive, may end a wait.
  void note_unarrived(uint64_t sender, const Status::Peer& view) {
    const Index from = member_for(sender);
    const Index to = member_for(view.id);
    if (to == kAnyMember || job_.members[from].has_moved) return;
    const std::optional<Status>& receiver = endpoints_.at(view.id)->status;
    const auto back = views_.find({view.id, sender});
    if (!receiver ||
        (back == views_.end() && receiver->peers.size() < receiver->summary.peer_count))
      return;
    if (view.traffic.messages_sent >
        (back != views_.end() ? back->second->traffic.messages_received : 0))
      job_.members[to].awaited.push_back({Status::Operation::transfer, from});
  }

  void add_routes(const std::string& host, const Status& status, const Status& before,
                  double seconds) {
    const auto key_of = [](const Status::Route& route) {
      return std::tuple(route.host, route.own_ip.bytes, route.peer_ip.bytes, route.path,
                        route.state);
    };
    std::map<decltype(key_of({})), Status::Route> old_routes;
    for (const Status::Route& each : before.routes) old_routes[key_of(each)] = each;
    for (const Status::Route& each : status.routes) {
      const auto text = [](const Ip& ip) { return ip.is_unspecified() ? "" : ip.text(); };
      std::array ends{std::pair(host, text(each.own_ip)),
                      std::pair(std::string(each.host.data()), text(each.peer_ip))};
      std::ranges::sort(ends);
      Route& route = routes_[{ends, each.path, each.state}];
      route.hosts = {ends[0].first, ends[1].first};
      route.ips = {ends[0].second, ends[1].second};
      route.path = static_cast<fi_keel_path>(each.path);
      route.state = each.state;
      const Status::Route& was = old_routes[key_of(each)];
      const uint64_t new_bytes = growth(was.bytes_received, each.bytes_received);
      route.bytes += each.bytes_received;
      route.bytes_per_second += static_cast<double>(new_bytes) / seconds;
      if (new_bytes != 0) route.speed = std::max(route.speed, static_cast<double>(each.speed));
      route.round_trip = std::max(route.round_trip, seconds_of(each.round_trip));
      if (const double least = seconds_of(each.least_round_trip);
          route.least_round_trip == 0 || least < route.least_round_trip)
        route.least_round_trip = least;
      route.retransmissions += each.retransmissions;
      route.recoveries += each.recoveries;
      route.new_segments += growth(was.segments, each.segments);
      route.new_retransmissions += growth(was.retransmissions, each.retransmissions);
    }
  }

  using Place = std::pair<std::string, std::string>;

  Job& job_;
  const Endpoints& endpoints_;
  int launched_ = 0;
  // By id: a peer's host, PID and rank, as another endpoint got them in its hello.
  std::map<uint64_t, const Status::Peer*> hellos_;
  // By a pair of ids: what the first endpoint reports about the second.
  std::map<std::pair<uint64_t, uint64_t>, const Status::Peer*> views_;
  std::map<uint64_t, Index> index_of_;
  std::map<uint64_t, Index> by_process_;
  std::map<std::pair<std::string, pid_t>, Index> by_pid_;
  std::map<Index, std::pair<inspect::Mpi, uint64_t>> main_weights_;
  std::map<std::pair<uint64_t, uint64_t>, Flow> flows_;
  std::map<std::tuple<std::array<Place, 2>, uint8_t, Status::Route::State>, Route> routes_;
};

}  // namespace

const char* name_of(State state) {
  constexpr const char* kNames[] = {
      "deadlocked",  "waiting",     "dead",      "gone", "closed",    "stopped",      "cut off",
      "unreachable", "not reading", "not asked", "away", "in a call", "transferring", "running"};
  return kNames[static_cast<size_t>(state)];
}

Job::Job(const Endpoints& endpoints, std::set<pid_t> other_pids)
    : outsiders(std::move(other_pids)) {
  Builder(*this, endpoints).build();
}

}  // namespace keel::info::job

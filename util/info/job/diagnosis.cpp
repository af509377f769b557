// A member is stuck if it has only polled between the looks, with no traffic. The completion of any
// one operation may free it, so it is deadlocked only if all its operations lead to stuck members.
#include "info/job/diagnosis.h"

#include <boost/algorithm/string/join.hpp>

namespace keel::info::job {
namespace {

using inspect::Miss;
using inspect::Trouble;

constexpr double kStuckShare = 0.5;
constexpr double kWorkingShare = 0.2;
constexpr double kComputingShare = 0.1;
constexpr double kAwaySeconds = 0.5;
constexpr size_t kMostOfAKind = 3;
constexpr size_t kLongestCycleShown = 8;

State state_of_silent(const Member& member) {
  if (member.silence == Silence::stopped) return State::stopped;
  if (member.troubles.contains(Trouble::closed)) return State::closed;
  if (member.silence == Silence::unresponsive) return State::unresponsive;
  if (member.silence != Silence::unreachable && member.troubles.contains(Trouble::failed))
    return State::dead;
  if (member.silence == Silence::gone) return State::gone;
  if (member.troubles.contains(Trouble::out_of_reach)) return State::cut_off;
  return member.silence == Silence::unreachable ? State::unreachable : State::barred;
}

class Diagnostician {
 public:
  Diagnostician(Job& job, Diagnosis& diagnosis)
      : job_(job), members_(job.members), diagnosis_(diagnosis) {
    for (Index each = 0; each < members_.size(); ++each)
      on_host_[members_[each].host].push_back(each);
    hides_nodes_ = mpi_hides_nodes();
  }

  void diagnose() {
    classify();
    link_waits();
    std::vector<Finding> waits;
    for (auto cause = State::dead; cause <= State::running;
         cause = static_cast<State>(static_cast<int>(cause) + 1))
      blame(cause, waits);
    if (!job_.is_complete) blame_unknown_processes(waits);
    const Indices deadlocked = all_where([&](Index each) { return is_unexplained(each); });
    find_misses();
    if (!deadlocked.empty()) describe_deadlock(deadlocked);
    std::ranges::move(waits, std::back_inserter(diagnosis_.findings));
    add_notes();
  }

 private:
  Indices all_where(auto holds) const {
    Indices found;
    for (Index each = 0; each < members_.size(); ++each)
      if (holds(each)) found.push_back(each);
    return found;
  }
  bool is_unexplained(Index each) const {
    return members_[each].state == State::waiting && !blamed_.contains(each);
  }
  const Indices& neighbours_of(Index each) const { return on_host_.at(members_[each].host); }
  bool may_wait_unseen(Index each) const { return hides_nodes_ && neighbours_of(each).size() > 1; }
  const char* library() const { return job_.mpi != inspect::Mpi::unknown ? "MPI" : "libfabric"; }
  std::string who_waits(const Indices& waiters) const {
    return name_of(job_, waiters) + (waiters.size() == 1 ? " waits " : " wait ");
  }

  // MPICH and Intel MPI bypass keel within a node, unless keel-run --all-traffic is used. Traffic
  // or a wait between two ranks of one host shows that keel is not bypassed.
  bool mpi_hides_nodes() const {
    if (job_.mpi != inspect::Mpi::mpich && job_.mpi != inspect::Mpi::intel_mpi) return false;
    for (const Member& member : members_) {
      const auto is_neighbour = [&](Index other) {
        return other != kAnyMember && &members_[other] != &member &&
               members_[other].host == member.host;
      };
      if (std::ranges::any_of(member.awaited, is_neighbour, &Operation::peer) ||
          std::ranges::any_of(member.sent_to,
                              [&](const auto& flow) { return is_neighbour(flow.first); }))
        return false;
    }
    return on_host_.size() < members_.size();
  }

  void classify() {
    for (Member& member : members_) {
      const bool is_idle = member.shares && !member.has_moved;
      member.state = !member.has_answered()                            ? state_of_silent(member)
                     : member.troubles.contains(Trouble::out_of_reach) ? State::cut_off
                     : member.seconds_away >= kAwaySeconds &&
                             (!member.shares || member.shares->waiting < kStuckShare)
                         ? State::away
                     : is_idle && member.shares->waiting >= kStuckShare ? State::waiting
                                                                        : State::running;
      diagnosis_.is_bad |= !member.has_answered() && member.state != State::closed;
    }
    const auto is_under_way = [&](const Operation& each) {
      return each.kind == Status::Operation::transfer &&
             (each.peer == kAnyMember || members_[each.peer].state == State::waiting ||
              members_[each.peer].state >= State::unseen);
    };
    for (Member& member : members_)
      if (member.state == State::waiting && std::ranges::any_of(member.awaited, is_under_way))
        member.state = State::transferring;
    const auto shows_no_wait = [&](Index each) {
      const Member& member = members_[each];
      return member.state == State::waiting && member.awaited.empty() && !member.is_probing;
    };
    for (const auto& [host, neighbours] : on_host_)
      if (!hides_nodes_ || std::ranges::all_of(neighbours, shows_no_wait))
        for (const Index each : neighbours)
          if (shows_no_wait(each)) members_[each].state = State::unseen;
  }

  void link_waits() {
    waiters_of_.resize(members_.size());
    for (Index each = 0; each < members_.size(); ++each) {
      const Member& member = members_[each];
      if (member.state != State::waiting) continue;
      for (const Operation& operation : member.awaited)
        (operation.peer == kAnyMember ? waiters_of_any_ : waiters_of_[operation.peer])
            .push_back(each);
      if (member.is_probing) waiters_of_any_.push_back(each);
    }
  }

  // Follows the waits backwards from the members in that state. A member that shows a wait may yet
  // be waiting for a neighbour, with a receive posted ahead.
  void blame(State cause, std::vector<Finding>& findings) {
    const Indices suspects = all_where([&](Index each) { return members_[each].state == cause; });
    std::set<Index> awaited;
    std::set<Index> waiters;
    std::set<std::string_view> hosts_seen;
    Indices queue = suspects;
    // A closed member sends nothing more, so an any-source wait is for those that still run.
    const bool may_be_anyone =
        cause != State::closed || std::ranges::none_of(members_, [](const Member& member) {
          return member.state >= State::away;
        });
    for (size_t next = 0; next < queue.size(); ++next) {
      const Index target = queue[next];
      const auto follow = [&](const Indices& candidates) {
        for (const Index each : candidates) {
          if (!is_unexplained(each) && !waiters.contains(each)) continue;
          if (next < suspects.size()) awaited.insert(target);
          if (waiters.insert(each).second) queue.push_back(each);
        }
      };
      follow(waiters_of_[target]);
      if (next == 0 && may_be_anyone) follow(waiters_of_any_);
      if (hides_nodes_ && hosts_seen.insert(members_[target].host).second)
        follow(neighbours_of(target));
    }
    // An any-source wait may be for any of the suspects.
    const auto is_waiter = [&](Index each) { return waiters.contains(each); };
    std::set<std::string_view> hosts_waiting;
    for (const Index each : waiters) hosts_waiting.insert(members_[each].host);
    const bool is_any_awaited = may_be_anyone && std::ranges::any_of(waiters_of_any_, is_waiter);
    for (const Index each : suspects)
      if (is_any_awaited || (hides_nodes_ && hosts_waiting.contains(members_[each].host)))
        awaited.insert(each);
    for (const Index each : waiters) blamed_[each] = cause;

    const Indices others = all_where(
        [&](Index each) { return members_[each].state == cause && !awaited.contains(each); });
    if (!waiters.empty()) {
      const Indices targets(awaited.begin(), awaited.end());
      const Indices sources(waiters.begin(), waiters.end());
      findings.push_back({"wait",
                          who_waits(sources) + common_place(sources, " ") + "for " +
                              full_name_of(job_, targets) + ", which " +
                              condition_of(cause, targets),
                          targets});
    }
    if (!others.empty() && cause < State::away)
      findings.push_back(
          {"silence", full_name_of(job_, others) + " " + condition_of(cause, others), others});
  }

  // A process that no member has heard of may yet end a wait for anyone.
  void blame_unknown_processes(std::vector<Finding>& findings) {
    Indices queue;
    const auto follow = [&](const Indices& candidates) {
      for (const Index each : candidates) {
        if (!is_unexplained(each)) continue;
        blamed_[each] = State::running;
        queue.push_back(each);
      }
    };
    follow(waiters_of_any_);
    for (size_t next = 0; next < queue.size(); ++next) {  // NOLINT(*-loop-convert): it grows
      const Index target = queue[next];
      follow(waiters_of_[target]);
      if (hides_nodes_) follow(neighbours_of(target));
    }
    if (queue.empty()) return;
    std::ranges::sort(queue);
    findings.push_back({"wait", who_waits(queue) + common_place(queue, " ") +
                                    "for anyone, perhaps a process that has yet to connect"});
  }

  // The place that all visible waits share, as "in a receive", followed by `ending`; or nothing.
  std::string common_place(const Indices& waiters, const char* ending) const {
    for (const bool with_tag : {true, false}) {
      std::set<std::string> places;
      for (const Index each : waiters)
        if (const Member& member = members_[each]; !member.awaited.empty() || member.is_probing)
          places.insert(member.awaited.empty() ? "in a probe"
                                               : place_of(member.awaited.front(), with_tag));
      if (places.size() == 1) return *places.begin() + ending;
    }
    return {};
  }

  std::string condition_of(State state, const Indices& group) const {
    const bool is_one = group.size() == 1;
    const std::string has = is_one ? "has " : "have ";
    const std::string is = is_one ? "is " : "are ";
    double away = members_[group.front()].seconds_away;
    for (const Index each : group) away = std::min(away, members_[each].seconds_away);
    switch (state) {
      case State::dead:
        return has + "died";
      case State::gone:
        return has + "died or exited";
      case State::closed:
        return has + "finished with " + library();
      case State::stopped:
        return is + "stopped, by a signal or a debugger";
      case State::cut_off:
        return is + (members_[group.front()].has_answered()
                         ? "running, but cut off from peers: a link is cut"
                         : "out of reach: the link is cut, or the host is down");
      case State::unreachable:
        return is +
               "out of reach from here: the link is cut, the host is down, or a firewall bars it";
      case State::unresponsive:
        return has +
               "stopped reading, though the host answers: stopped, frozen, or computing with "
               "FI_KEEL_ASYNC_PROGRESS=off";
      case State::barred:
        return "cannot be asked: " + members_[group.front()].reason;
      case State::away:
        return has + "not called " + library() + " for " + time_text(away) +
               (is_one ? "" : " or more");
      case State::unseen:
        return is + "calling " + library() + ", with no wait that keel can see";
      case State::transferring:
        return is + "in the middle of a transfer";
      default:
        return is + "at work";
    }
  }

  // A healthy job shows near misses too. So a wrong tag or source counts only if no later message
  // can end the wait.
  void find_misses() {
    Indices mismatched;
    for (Index each = 0; each < members_.size(); ++each) {
      if (members_[each].state != State::waiting) continue;
      const auto cause = blamed_.find(each);
      const bool is_final = cause == blamed_.end() || cause->second == State::closed ||
                            cause->second == State::unseen;
      const std::string text = describe_miss(each, is_final ? Miss::far : Miss::source);
      if (text.empty()) continue;
      mismatched.push_back(each);
      if (mismatched.size() <= kMostOfAKind)
        diagnosis_.findings.push_back({"mismatch", text, {each}});
    }
    if (mismatched.size() <= kMostOfAKind) return;
    mismatched.erase(mismatched.begin(), mismatched.begin() + kMostOfAKind);
    diagnosis_.findings.push_back(
        {"mismatch", "a message misses its receive like that at " + name_of(job_, mismatched),
         mismatched});
  }

  // Describes the closest near miss, or returns nothing if none is closer than `nearest`.
  std::string describe_miss(Index waiter, Miss nearest) const {
    std::string text;
    for (const Operation& receive : members_[waiter].awaited) {
      for (const Operation& message : members_[waiter].unexpected) {
        if (receive.kind != Status::Operation::receive || receive.has_tag != message.has_tag ||
            message.peer == kAnyMember)
          continue;
        const bool is_any = receive.peer == kAnyMember;
        const Miss miss = find_miss(receive.mpi, message.tag, receive.tag, receive.ignore,
                                    is_any || receive.peer == message.peer);
        if (miss >= nearest) continue;
        nearest = miss;
        text = name_of(job_, {waiter}) + " waits for " + tag_of(receive) + " from " +
               (is_any ? "anyone" : name_of(job_, {receive.peer})) +
               (is_any || miss == Miss::source ? ", but " + name_of(job_, {message.peer})
                                               : ", which") +
               " sent " + tag_of(message) +
               (miss == Miss::communicator ? " on another communicator" : "");
      }
    }
    return text;
  }

  // The member that `each` waits for. If it shows no wait, the next on its host that shows one.
  Index successor_of(Index each) const {
    if (!members_[each].awaited.empty()) return members_[each].awaited.front().peer;
    const Indices& neighbours = neighbours_of(each);
    const auto own = std::ranges::lower_bound(neighbours, each) - neighbours.begin();
    for (size_t step = 1; step < neighbours.size() && hides_nodes_; ++step)
      if (const Index other = neighbours[(own + step) % neighbours.size()];
          !members_[other].awaited.empty())
        return other;
    return kAnyMember;
  }

  std::vector<Indices> cycles_among(const Indices& deadlocked) const {
    std::vector<Indices> cycles;
    std::set<Index> visited;
    for (const Index start : deadlocked) {
      Indices walk;
      Index each = start;
      for (; each != kAnyMember && visited.insert(each).second; each = successor_of(each))
        walk.push_back(each);
      walk.erase(walk.begin(), std::ranges::find(walk, each));
      if (walk.empty()) continue;
      std::rotate(walk.begin(), std::ranges::min_element(walk), walk.end());
      cycles.push_back(walk);
    }
    return cycles;
  }

  std::string describe_cycle(Indices cycle) const {
    std::string text = name_of(job_, {cycle.front()});
    for (size_t step = 1; step <= cycle.size(); ++step) {
      const Index from = cycle[step - 1];
      const bool is_shown = step < kLongestCycleShown / 2 || cycle.size() - step < 2 ||
                            cycle.size() <= kLongestCycleShown;
      // A wait within a node is hidden, so the cycle may pass through any rank there.
      const bool has_gap =
          !is_shown || (members_[from].awaited.empty() && neighbours_of(from).size() > 2);
      if (has_gap && !text.ends_with("...")) text += " -> ...";
      if (is_shown) text += format(" -> %d", members_[cycle[step % cycle.size()]].number);
    }
    if (cycle.size() > kLongestCycleShown) text += format(" (%zu in all)", cycle.size());
    std::ranges::sort(cycle);
    return text + "; " + describe_places(cycle);
  }

  std::string describe_places(const Indices& waiters) const {
    std::map<std::string, Indices> by_place;
    for (const bool with_tag : {true, false}) {
      by_place.clear();
      for (const Index each : waiters) {
        const Member& member = members_[each];
        by_place[!member.awaited.empty() ? place_of(member.awaited.front(), with_tag)
                 : member.is_probing     ? "in a probe"
                                         : "within a node, where keel cannot see"]
            .push_back(each);
      }
      if (by_place.size() <= kMostOfAKind) break;
    }
    if (by_place.size() == 1)
      return (waiters.size() == 1 ? "it waits " : "each waits ") + by_place.begin()->first;
    std::vector<std::string> parts;
    parts.reserve(by_place.size());
    for (const auto& [place, group] : by_place) parts.push_back(who_waits(group) + place);
    return boost::join(parts, "; ");
  }

  void describe_deadlock(const Indices& deadlocked) {
    const Indices computing = all_where([&](Index each) {
      const Member& member = members_[each];
      return is_unexplained(each) &&
             (member.shares->computing_beside >= kComputingShare ||
              member.shares->working >= kWorkingShare || member.seconds_away >= kAwaySeconds);
    });
    const bool is_sure =
        std::ranges::none_of(deadlocked, [&](Index each) { return may_wait_unseen(each); });
    const char* kind = computing.empty() ? "deadlock" : "standstill";
    const std::string title =
        (computing.empty() && !is_sure ? "likely " : "") + std::string(kind) + ": ";
    std::vector<Finding>& findings = diagnosis_.findings;

    std::set<Index> rest(deadlocked.begin(), deadlocked.end());
    std::vector<Indices> cycles = cycles_among(deadlocked);
    cycles.resize(std::min(cycles.size(), kMostOfAKind));
    for (const Indices& cycle : cycles) {
      findings.push_back({kind, title + describe_cycle(cycle), cycle});
      for (const Index each : cycle) rest.erase(each);
    }
    if (const Indices others(rest.begin(), rest.end()); !others.empty())
      findings.push_back(
          {kind,
           (cycles.empty() ? title + "nothing is on its way to " : "also held up: ") +
               name_of(job_, others) + "; " + describe_places(others),
           others});
    if (!computing.empty())
      return findings.push_back({kind,
                                 "other work of " + name_of(job_, computing) +
                                     ", between its polls or in other threads, may yet end that",
                                 computing});
    diagnosis_.is_bad = true;
    for (const Index each : deadlocked) members_[each].state = State::deadlocked;
  }

  void add_notes() {
    std::vector<std::string>& notes = diagnosis_.notes;
    if (hides_nodes_)
      notes.push_back(format(
          "%s keeps traffic within a node to itself, so keel cannot see those messages or waits; "
          "keel-run --all-traffic shows them",
          inspect::name_of(job_.mpi)));
    diagnosis_.is_bad |= !job_.missing_ranks.empty();
    if (!job_.missing_ranks.empty())
      notes.push_back("no rank that has answered has heard from rank " +
                      ranges_of(job_.missing_ranks) + "; ask on another of the job's hosts");
    if (job_.lacks_flows)
      notes.emplace_back(
          "some have many peers, and have listed only the busiest and those awaited");
    if (!job_.outsiders.empty())
      notes.push_back("not of this job, on this node: pid " +
                      ranges_of({job_.outsiders.begin(), job_.outsiders.end()}) +
                      "; --job PID shows another");
  }

  Job& job_;
  std::vector<Member>& members_;
  Diagnosis& diagnosis_;
  std::map<std::string, Indices> on_host_;
  bool hides_nodes_ = false;
  std::vector<Indices> waiters_of_;
  Indices waiters_of_any_;
  // For each waiter, the state of the members at the end of its chain of waits.
  std::map<Index, State> blamed_;
};

}  // namespace

Diagnosis::Diagnosis(Job& job) {
  Diagnostician(job, *this).diagnose();
  const bool is_any_stuck = !findings.empty();
  if (!is_any_stuck) find_late_members(job, findings);
  find_slow_routes(job, findings);
  if (is_any_stuck) return;
  const bool is_all_unseen = std::ranges::all_of(
      job.members, [](const Member& member) { return member.state == State::unseen; });
  findings.push_back({"none", is_all_unseen ? "all are in a call, and keel sees no traffic or wait"
                              : job.has_ranks ? "no rank is stuck"
                                              : "no process is stuck"});
}

}  // namespace keel::info::job

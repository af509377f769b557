#include "info/inspect.h"

#include <unistd.h>

#include <set>

#include "base/clock.h"
#include "base/error.h"
#include "base/event_set.h"
#include "info/local_query.h"
#include "info/processes.h"
#include "transport/shm/identity.h"

namespace keel::info {
namespace {

constexpr Nanos kAnswerTimeout = 3 * kSecond;
// Well within the usual limit on descriptors.
constexpr size_t kQueriesAtOnce = 512;
// Anyone can bind an inspection socket's name, so an answer is not trusted to be a snapshot.
constexpr size_t kLongestAnswer = 1 << 20;
constexpr int kDeepestAnswer = 8;

std::string why_silent(pid_t pid) {
  return shm::is_stopped(pid)
             ? "it is stopped, by a signal or a debugger; continue it (kill -CONT) and ask again"
             : "it did not answer in 3 s: it is frozen, or it makes no libfabric call and has no "
               "thread (FI_KEEL_ASYNC_PROGRESS=off)";
}

std::string why_shut_out(pid_t /*pid*/) {
  return geteuid() == 0 ? "its network namespace could not be entered"
                        : "only root may enter its network namespace";
}

// Appends the snapshot to `endpoints`. Returns the problem, or nothing.
std::string read_answer(const UniqueFd& socket, pid_t pid, Nanos deadline, Json& endpoints) {
  std::string text;
  char piece[16 << 10];
  for (ssize_t size = 1; size != 0 && text.size() < kLongestAnswer;) {
    size = recv(socket.get(), piece, sizeof piece, 0);
    if (size > 0) text.append(piece, static_cast<size_t>(size));
    if (size >= 0) continue;
    if (errno != EAGAIN) break;
    if (now() >= deadline || shm::is_stopped(pid)) return why_silent(pid);
    await_readable(socket.get(), 100);
  }
  if (text.empty()) return "it hung up: it is closing, or short of memory or descriptors";
  const auto is_shallow = [](int depth, Json::parse_event_t, Json&) {
    return depth < kDeepestAnswer;
  };
  Json snapshot = Json::parse(text, is_shallow, false);
  if (!snapshot.is_object()) return "its answer is not a snapshot";
  if (snapshot.empty()) return kRefused;
  endpoints.push_back(std::move(snapshot));
  return {};
}

std::string ask_as_owner(const std::string& name, const ucred& owner, Json& endpoints) {
  const LocalQuery query(name, {}, owner.uid);
  if (query.owner.pid != owner.pid) return kRefused;
  return read_answer(query.socket, owner.pid, now() + kAnswerTimeout, endpoints);
}

class Inspector {
 public:
  explicit Inspector(pid_t pid)
      : pid_(pid), prefix_(kInspectionPrefix + (pid != 0 ? format("%d-", own_view_of(pid)) : "")) {}

  // An abstract socket can be reached only from its own network namespace.
  Json everywhere() {
    ask_here();
    std::set<std::string> visited{"", network_namespace_of(getpid())};
    for (const pid_t each : processes_like(pid_))
      if (visited.insert(network_namespace_of(each)).second &&
          !listeners_beside(each, prefix_).empty())
        ask_in_network_of(each);
    if (pid_ != 0 && processes_.empty())
      entry_for(pid_)["problem"] = network_namespace_of(pid_).empty()
                                       ? "it has no keel endpoint that this user can reach"
                                       : "it has no keel endpoint";
    return found();
  }

 private:
  Json& entry_for(pid_t pid) {
    return processes_.try_emplace(pid, Json{{"pid", pid}, {"endpoints", Json::array()}})
        .first->second;
  }

  Json found() const {
    Json all = Json::array();
    for (const auto& [pid, entry] : processes_) all.push_back(entry);
    return all;
  }

  bool is_wanted(const ucred& owner) const {
    return pid_ != 0 ? owner.pid == pid_ : geteuid() == 0 || owner.uid == geteuid();
  }

  void ask_here() {
    const auto listeners = listeners_beside(getpid(), prefix_);
    for (auto each = listeners.begin(); each != listeners.end();) {
      // All are asked first, so that the silent ones are waited for together.
      std::vector<LocalQuery> queries;
      for (; each != listeners.end() && queries.size() < kQueriesAtOnce; ++each) {
        LocalQuery query(each->first, {});
        // The listener's backlog is full of queries that it never accepted.
        if (query.failure == EAGAIN) blame_owner(each->second, why_silent);
        if (query.failure == 0 && is_wanted(query.owner)) queries.push_back(std::move(query));
      }
      const Nanos deadline = now() + kAnswerTimeout;
      for (const LocalQuery& query : queries) {
        Json& entry = entry_for(query.owner.pid);
        std::string problem =
            read_answer(query.socket, query.owner.pid, deadline, entry["endpoints"]);
        if (problem == kRefused && geteuid() == 0)
          problem = ask_as_owner(query.name, query.owner, entry["endpoints"]);
        if (!problem.empty()) entry["problem"] = problem;
      }
    }
  }

  // Anyone can put a PID in a name, so the owner is looked up.
  void blame_owner(ino_t socket, std::string (*problem)(pid_t)) {
    for (const pid_t each : processes_like(pid_))
      if (has_socket(each, socket)) entry_for(each)["problem"] = problem(each);
  }

  void ask_in_network_of(pid_t member) {
    const std::optional<std::string> answer = in_network_namespace_of(member, [this] {
      processes_.clear();
      ask_here();
      return found().dump();
    });
    if (!answer)
      for (const auto& [name, socket] : listeners_beside(member, prefix_))
        blame_owner(socket, why_shut_out);
    for (const Json& entry : Json::parse(answer.value_or("[]"))) processes_[entry["pid"]] = entry;
  }

  const pid_t pid_;
  const std::string prefix_;
  std::map<pid_t, Json> processes_;
};

}  // namespace

Json inspect(pid_t pid) { return Inspector(pid).everywhere(); }

}  // namespace keel::info

#include "info/job/crawler.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <cinttypes>
#include <thread>

#include "info/local_query.h"
#include "info/processes.h"
#include "transport/shm/identity.h"
#include "transport/tcp/socket.h"

namespace keel::info::job {
namespace {

// Long enough for TCP to resend one lost SYN.
constexpr Nanos kAnswerTimeout = 2 * kSecond;
constexpr size_t kLongestStatus = 64 << 20;
// Between the starts of two looks, and between two answers of one endpoint.
constexpr Nanos kLookInterval = kSecond;
constexpr Nanos kShortestInterval = kSecond / 2;

void sleep_until(Nanos time) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(time - now()));
}

// Returns how many queries may be open at once. With more, more timeouts overlap.
size_t raise_descriptor_limit() {
  constexpr rlim_t kForOtherUses = 32;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  return std::max(limit.rlim_cur, kForOtherUses + 1) - kForOtherUses;
}

// The job's other ranks may be reachable only from this process's network namespace.
void enter_network_of(pid_t pid) {
  if (const std::string theirs = network_namespace_of(pid);
      !theirs.empty() && theirs != network_namespace_of(getpid()) && !join_network_of(pid))
    throw Error(FI_EACCES, format("this user may not enter the network namespace of %d", pid));
}

bool enter_a_container() {
  std::set<std::string> visited{"", network_namespace_of(getpid())};
  return std::ranges::any_of(processes_like(0), [&](pid_t each) {
    return visited.insert(network_namespace_of(each)).second &&
           !listeners_beside(each, kInspectionPrefix).empty() && join_network_of(each);
  });
}

// The PID in a socket's name may be forged or a container's, so look for the socket in /proc.
ucred owner_of(const Endpoint& endpoint) {
  std::vector<pid_t> suspects = processes_like(0);
  suspects.insert(suspects.begin(), endpoint.local_pid);
  for (const pid_t each : suspects)
    if (struct stat facts{}; has_socket(each, endpoint.socket_inode) &&
                             stat(format("/proc/%d", each).c_str(), &facts) == 0)
      return {each, facts.st_uid, facts.st_gid};
  return {0, static_cast<uid_t>(-1), 0};
}

}  // namespace

Crawler::Crawler(pid_t pid, uint16_t most_peers)
    : pid_(pid), most_peers_(most_peers), most_queries_(raise_descriptor_limit()) {
  if (pid != 0) enter_network_of(pid);
  if (!find_seed() && !(pid == 0 && enter_a_container() && find_seed()))
    throw Error(FI_ENOENT,
                pid != 0 ? format("process %d has no keel endpoint; give the PID of a rank", pid)
                         : "no process of this user has a keel endpoint on this node");
  if (geteuid() != 0 && user_ != geteuid())
    throw Error(FI_EACCES, format("process %d: %s", pid, kRefused));
}

void Crawler::find_local() {
  for (const auto& [name, inode] : listeners_beside(getpid(), kInspectionPrefix)) {
    pid_t pid = 0;
    uint64_t id = 0;
    if (std::sscanf(&name[std::strlen(kInspectionPrefix)], "%d-%" SCNx64, &pid, &id) != 2 ||
        id == 0)
      continue;
    // Another user can bind a name with the same id, but cannot put that socket in our processes.
    if (!entries_[id].socket_name.empty() &&
        !((geteuid() != 0 || pid == pid_) && has_socket(pid, inode)))
      continue;
    Entry& entry = entries_[id];
    entry.id = id;
    entry.socket_name = name;
    entry.socket_inode = inode;
    entry.local_pid = pid;
  }
}

// The seed is the process from which the job is found. It may be stopped, so all local endpoints
// are queued to be asked.
bool Crawler::find_seed() {
  entries_.clear();
  find_local();
  const pid_t named = pid_ != 0 ? own_view_of(pid_) : 0;
  std::vector<Entry*> local;
  std::map<std::tuple<bool, pid_t, uid_t>, std::vector<Entry*>> by_owner;
  for (auto& [id, entry] : entries_) local.push_back(&entry);
  std::ranges::sort(local, {}, &Entry::local_pid);
  for (Entry* entry : local) {
    // Once a process of this user's has been found, only its other endpoints matter.
    if (pid_ != 0 ? entry->local_pid != named
                  : !by_owner.empty() && !std::get<0>(by_owner.begin()->first) &&
                        entry->local_pid != by_owner.begin()->second.front()->local_pid)
      continue;
    const LocalQuery query(entry->socket_name, question_for(*entry));
    const ucred owner = query.failure == EAGAIN ? owner_of(*entry) : query.owner;
    const bool is_foreign = owner.uid != geteuid();
    if (pid_ != 0 ? owner.pid == pid_ : owner.pid != 0 && (!is_foreign || geteuid() == 0))
      by_owner[{is_foreign, owner.pid, owner.uid}].push_back(entry);
  }
  if (by_owner.empty()) return false;
  user_ = std::get<uid_t>(by_owner.begin()->first);
  for (Entry* entry : by_owner.begin()->second) entry->is_member = true;
  to_ask_.assign(local.begin(), local.end());
  return true;
}

void Crawler::look() {
  if (last_look_) plan_next_look();
  last_look_ = now();
  for (epoll_event room[256];;) {
    for (; !to_ask_.empty() && queries_.size() < most_queries_; to_ask_.pop_front()) {
      if (to_ask_.front()->status) sleep_until(to_ask_.front()->answered_at + kShortestInterval);
      ask(*to_ask_.front());
    }
    const std::span<epoll_event> ready = events_.take(room);
    for (const epoll_event& event : ready)
      if (const auto query = queries_.find(static_cast<int>(event.data.u64));
          query != queries_.end())
        advance(*query->second);
    // Read all answers before checking deadlines: on a busy node this process may have been late.
    if (!ready.empty()) continue;
    give_up_overdue();
    if (is_awaiting()) {
      events_.wait_precisely(*awaited_.front()->deadline - now());
    } else if (to_ask_.empty()) {
      break;
    } else {
      // Queries to silent endpoints hold all the descriptors.
      while (queries_.size() >= most_queries_) hang_up(queries_.begin()->second->entry);
    }
  }
  for (Entry* entry : std::exchange(awaited_, {})) entry->deadline.reset();
}

void Crawler::plan_next_look() {
  sleep_until(*last_look_ + kLookInterval);
  for (auto& [id, entry] : entries_) {
    entry.was_asked_again = false;
    entry.is_member ? to_ask_.push_back(&entry) : hang_up(entry);
  }
  std::ranges::sort(to_ask_, {}, &Entry::answered_at);
  // An endpoint without TCP may have opened its local socket since the last look.
  if (std::ranges::count(to_ask_, Silence::barred, &Entry::silence) != 0) find_local();
}

// Until a member has answered, any local endpoint may turn out to be of the seed's job.
bool Crawler::is_awaiting() const {
  return std::ranges::any_of(awaited_, [&](const Entry* entry) {
    return entry->deadline && (entry->is_member || directories_.empty());
  });
}

// An overdue query stays open, so that new ones do not fill a stopped process's backlog.
void Crawler::give_up_overdue() {
  for (; !awaited_.empty(); awaited_.pop_front()) {
    Entry& entry = *awaited_.front();
    if (!entry.deadline) continue;
    if (*entry.deadline > now()) return;
    const bool is_reached = std::ranges::any_of(entry.queries, &Query::has_asked);
    settle(entry, !is_reached ? entry.evidence
                  : entry.local_pid != 0 && shm::is_stopped(entry.local_pid)
                      ? Silence::stopped
                      : Silence::unresponsive);
  }
}

void Crawler::settle(Entry& entry, Silence silence, std::string reason) {
  entry.deadline.reset();
  entry.silence = silence;
  entry.reason = std::move(reason);
  if (silence == Silence::none) return;
  entry.status.reset();
  entry.earlier.reset();
}

inspect::Question Crawler::question_for(const Entry& entry) const {
  return {.topic = inspect::Question::Topic::status,
          .most_peers = most_peers_,
          .known_directories = {entry.last_summary ? entry.last_summary->directory : 0,
                                largest_directory_.second}};
}

void Crawler::ask(Entry& entry) {
  const bool is_known_silent =
      entry.silence == Silence::unresponsive || entry.silence == Silence::unreachable;
  if (entry.silence != Silence::stopped && std::ranges::any_of(entry.queries, &Query::has_asked))
    return is_known_silent && entry.local_pid == 0 ? settle(entry, Silence::unresponsive) : void();
  hang_up(entry);
  entry.evidence = Silence::unreachable;
  entry.socket_name.empty() ? ask_by_tcp(entry) : ask_here(entry);
  if (entry.queries.empty() || is_known_silent) return;
  entry.deadline = now() + kAnswerTimeout;
  awaited_.push_back(&entry);
}

void Crawler::ask_here(Entry& entry) {
  if (entry.silence == Silence::stopped && shm::is_stopped(entry.local_pid)) return;
  const inspect::Question question = question_for(entry);
  LocalQuery query(entry.socket_name, question, entry.asks_as_owner ? user_ : std::nullopt);
  if (query.failure != 0 && query.failure != EAGAIN) return settle(entry, Silence::gone);
  // EAGAIN: the listener's backlog is full of queries that it never accepted.
  const ucred owner = query.failure == EAGAIN ? owner_of(entry) : query.owner;
  if (owner.uid != user_) {
    entry.local_pid = 0;
    entry.socket_name.clear();
    return entry.is_member ? ask_by_tcp(entry) : void();
  }
  entry.local_pid = owner.pid;
  if (!entry.status && shm::is_stopped(owner.pid)) return settle(entry, Silence::stopped);
  if (query.failure != 0) return settle(entry, Silence::unresponsive);
  add_query(entry, std::move(query.socket), question, true);
}

void Crawler::ask_by_tcp(Entry& entry) {
  const Address address =
      entry.contact ? Address::from_bytes(entry.contact->address.data()) : Address();
  if (!address.has(Address::kTcp))
    return settle(entry, Silence::barred, "it has no TCP, and no socket here");
  if (entry.contact->issuer == 0)
    return settle(entry, Silence::barred, "a server answers only on its own node");
  if (!routes_) routes_.emplace(find_interfaces(), Settings(), Ip());
  inspect::Question question = question_for(entry);
  question.sign(*entry.contact);
  for (const Ip& ip : routes_->towards(address)) {
    try {
      add_query(entry, tcp::Socket::connect(ip, address.port, 0), question, false);
    } catch (const Error& error) {
      if (error.code() == ECONNREFUSED) entry.evidence = Silence::gone;
    }
  }
  if (entry.queries.empty()) settle(entry, entry.evidence);
}

void Crawler::add_query(Entry& entry, UniqueFd socket, const inspect::Question& question,
                        bool has_asked) {
  const int descriptor = socket.get();
  events_.add(descriptor, descriptor);
  if (!has_asked) events_.change(descriptor, EPOLLOUT, descriptor);
  entry.queries.push_back({entry, std::move(socket), question, has_asked});
  queries_[descriptor] = &entry.queries.back();
}

void Crawler::hang_up(Entry& entry) {
  for (const Query& query : entry.queries) queries_.erase(query.socket.get());
  entry.queries.clear();
}

void Crawler::ask_again(Entry& entry) {
  hang_up(entry);
  entry.deadline.reset();
  std::erase(awaited_, &entry);
  to_ask_.push_back(&entry);
}

void Crawler::advance(Query& query) {
  const int socket = query.socket.get();
  Entry& entry = query.entry;
  char piece[64 << 10];
  ssize_t size = query.has_asked
                     ? recv(socket, piece, sizeof piece, 0)
                     : send(socket, &query.question, sizeof query.question, MSG_NOSIGNAL);
  if (size > 0 && !std::exchange(query.has_asked, true))
    return events_.change(socket, EPOLLIN, socket);
  for (; size > 0 && query.answer.size() < kLongestStatus;
       size = recv(socket, piece, sizeof piece, 0))
    query.answer.append(piece, static_cast<size_t>(size));
  if (size < 0 && errno == EAGAIN) return;
  try {
    if (!query.answer.empty()) return take_answer(query);
    if (!query.has_asked && errno == ECONNREFUSED) entry.evidence = Silence::gone;
    // An endpoint that hangs up may be dead or just overloaded. A second query shows which.
    if (query.has_asked && !std::exchange(entry.was_asked_again, true)) return ask_again(entry);
    if (query.has_asked) entry.evidence = Silence::unresponsive;
  } catch (const Error& error) {
    // Another program has the endpoint's port by now, or the address leads to another host.
    entry.evidence = error.code() == FI_ECONNREFUSED ? Silence::gone : Silence::barred;
    entry.reason = error.text();
  }
  queries_.erase(socket);
  entry.queries.remove_if([&](const Query& each) { return &each == &query; });
  if (entry.queries.empty()) settle(entry, entry.evidence, entry.reason);
}

// Throws, with the entry's status unchanged, if the answer is not a valid status.
void Crawler::take_answer(Query& query) {
  Entry& entry = query.entry;
  const bool is_local = query.question.to == 0;
  if (is_local && query.answer == inspect::kUserRefusal) {
    if (geteuid() != 0 || std::exchange(entry.asks_as_owner, true))
      throw Error(FI_EACCES, kRefused);
    return ask_again(entry);
  }
  std::optional<Status> status = Status::decode(
      is_local ? query.answer : open_answer(query.answer, query.question, entry.contact->key));
  if (!status || status->summary.id != entry.id)
    throw Error(FI_EINVAL, query.answer.starts_with('{') ? "it runs another version of keel"
                                                         : "its answer is malformed");
  hang_up(entry);
  settle(entry, Silence::none);
  entry.answered_at = now();
  entry.last_summary = status->summary;
  entry.earlier = std::exchange(entry.status, std::move(status));
  if (!entry.is_member && !names_a_member(*entry.status)) return;
  const bool is_first = directories_.empty();
  entry.is_member = true;
  learn_from(*entry.status);
  if (!is_first) return;
  for (auto& [id, other] : entries_)
    if (other.status && !other.is_member && names_a_member(*other.status)) join(other);
}

bool Crawler::names_a_member(const Status& status) const {
  return directories_.contains(status.summary.directory) ||
         std::ranges::any_of(status.contacts, [&](const inspect::Contact& contact) {
           const auto found = entries_.find(inspect::id_in(contact));
           return found != entries_.end() && found->second.is_member;
         });
}

// A local endpoint has been asked already, or is queued to be.
void Crawler::join(Entry& entry) {
  if (std::exchange(entry.is_member, true)) return;
  if (entry.status) return learn_from(*entry.status);
  if (entry.queries.empty() && entry.silence == Silence::none &&
      (entry.socket_name.empty() || std::ranges::count(to_ask_, &entry) == 0))
    to_ask_.push_back(&entry);
}

void Crawler::learn_from(const Status& status) {
  directories_.insert(status.summary.directory);
  largest_directory_ =
      std::max(largest_directory_, {status.contacts.size(), status.summary.directory});
  for (const inspect::Contact& contact : status.contacts) {
    const uint64_t id = inspect::id_in(contact);
    if (id == 0) continue;
    Entry& entry = entries_[id];
    entry.id = id;
    // A query that is under way needs the key that it was made with.
    if (!entry.contact || entry.contact->issuer == 0) entry.contact = contact;
    join(entry);
  }
}

bool Crawler::has_job_ended() const {
  bool has_any_answered = false;
  for (const auto& [id, entry] : entries_) {
    if (!entry.is_member || !entry.last_summary) continue;
    if (entry.silence != Silence::gone) return false;
    has_any_answered = true;
  }
  return has_any_answered;
}

Endpoints Crawler::members() const {
  Endpoints all;
  for (const auto& [id, entry] : entries_)
    if (entry.is_member) all[id] = &entry;
  return all;
}

std::set<pid_t> Crawler::outsiders() const {
  std::set<pid_t> pids;
  for (const auto& [id, entry] : entries_)
    if (entry.last_summary || entry.silence == Silence::stopped) pids.insert(entry.local_pid);
  for (const auto& [id, entry] : entries_)
    if (entry.is_member) pids.erase(entry.local_pid);
  return pids;
}

}  // namespace keel::info::job

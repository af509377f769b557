#include "client/job.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace keel::client {

constexpr size_t kMostRanks = 256;

struct Board {
  struct Place {
    std::atomic<pid_t> pid;
    std::atomic<uint64_t> step;
    std::atomic<bool> is_kill_expected;
    std::atomic<bool> ended;
    char value[Rank::kLargestValue];
    char failure[1024];
  };

  std::atomic<uint64_t> arrivals;
  Place places[kMostRanks];
};

namespace {

std::shared_ptr<void> shared_memory(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {memory, [size](void* mapped) { munmap(mapped, size); }};
}

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

[[noreturn]] void run_rank(Board& board, size_t index, size_t size,
                           const std::function<void(Rank&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A test runner's handlers would resume its loop in this process.
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS, SIGABRT})
    std::signal(number, SIG_DFL);
  Board::Place& place = board.places[index];
  place.pid = getpid();
  try {
    Rank rank(board, index, size);
    body(rank);
  } catch (const std::exception& failure) {
    std::snprintf(place.failure, sizeof place.failure, "%s", failure.what());
    _exit(1);
  }
  // Not _exit: leak checkers and the provider's clean-up run at exit.
  std::exit(0);
}

std::string explain(const Board::Place& place, int status) {
  if (WIFSIGNALED(status))
    return place.is_kill_expected && WTERMSIG(status) == SIGKILL
               ? ""
               : std::string("killed by ") + strsignal(WTERMSIG(status));
  if (WEXITSTATUS(status) == 0) return "";
  return place.failure[0] != '\0' ? place.failure
                                  : "exit status " + std::to_string(WEXITSTATUS(status));
}

}  // namespace

void* Rank::slot(size_t rank) const { return board_.places[rank].value; }

void Rank::wait_until(const char* awaited, const std::function<bool()>& condition) const {
  for (Patience patience(awaited); !condition(); patience.check_clock())
    while_waiting ? while_waiting() : nap();
}

void Rank::barrier() {
  ++board_.arrivals;
  const uint64_t all = ++barriers_ * size;
  wait_until("a barrier", [&] { return board_.arrivals >= all; });
}

void Rank::reach(uint64_t step) { board_.places[index].step = step; }
uint64_t Rank::step_of(size_t rank) const { return board_.places[rank].step; }

void Rank::await(size_t rank, uint64_t step) {
  wait_until("another rank's step", [&] { return step_of(rank) >= step; });
}

pid_t Rank::pid_of(size_t rank) const {
  wait_until("a rank to start", [&] { return board_.places[rank].pid != 0; });
  return board_.places[rank].pid;
}

void Rank::kill(size_t rank) {
  board_.places[rank].is_kill_expected = true;
  ::kill(pid_of(rank), SIGKILL);
}

void Rank::await_end(size_t rank) {
  wait_until("a rank to end", [&] { return board_.places[rank].ended.load(); });
}

void run_job(size_t ranks, const std::function<void(Rank&)>& body, std::chrono::seconds limit) {
  if (ranks > kMostRanks)
    throw Failure("a job has at most " + std::to_string(kMostRanks) + " ranks");
  // SIGCHLD may be inherited as ignored. waitpid would then give no status, and hide a crash.
  std::signal(SIGCHLD, SIG_DFL);
  const auto memory = shared_memory(sizeof(Board));
  auto& board = *static_cast<Board*>(memory.get());
  std::fflush(nullptr);
  std::vector<pid_t> running(ranks);
  std::string failure;
  for (size_t rank = 0; rank < ranks; ++rank) {
    running[rank] = fork();
    if (running[rank] == 0) run_rank(board, rank, ranks, body);
    if (running[rank] < 0) failure = "cannot fork";
  }

  const Clock::time_point deadline = Clock::now() + limit;
  for (bool any = true; any; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    any = false;
    if (failure.empty() && Clock::now() > deadline) failure = "the job ran out of time";
    for (size_t rank = 0; rank < ranks; ++rank) {
      if (running[rank] <= 0) continue;
      if (!failure.empty()) kill(running[rank], SIGKILL);
      int status = 0;
      if (waitpid(running[rank], &status, WNOHANG) == 0) {
        any = true;
        continue;
      }
      running[rank] = 0;
      const std::string problem = explain(board.places[rank], status);
      if (failure.empty() && !problem.empty())
        failure = "rank " + std::to_string(rank) + ": " + problem;
      board.places[rank].ended = true;
    }
  }
  // A rank that fails closes its endpoint first, so another rank may exit before the cause does.
  for (size_t rank = 0; rank < ranks; ++rank)
    if (const char* text = board.places[rank].failure; failure.find(text) == std::string::npos)
      failure += "; rank " + std::to_string(rank) + ": " + text;

  if (!failure.empty()) throw Failure(failure);
}

void run_job_into(size_t ranks, void* result, size_t size,
                  const std::function<void(Rank&, void*)>& body, std::chrono::seconds limit) {
  const auto shared = shared_memory(size);
  run_job(
      ranks, [&](Rank& rank) { body(rank, shared.get()); }, limit);
  std::memcpy(result, shared.get(), size);
}

// The first call remembers the cores, so that a pinned process's children can use the others.
void pin_to_core(size_t nth) {
  static const cpu_set_t allowed = [] {
    cpu_set_t cores{};
    sched_getaffinity(0, sizeof cores, &cores);
    return cores;
  }();
  // sched_getaffinity fails on a machine with more than CPU_SETSIZE possible CPUs.
  if (CPU_COUNT(&allowed) == 0) return;
  cpu_set_t chosen = allowed;
  nth %= static_cast<size_t>(CPU_COUNT(&allowed));
  for (size_t core = 0, seen = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &allowed) && seen++ != nth) CPU_CLR(core, &chosen);
  sched_setaffinity(0, sizeof chosen, &chosen);
}

void join(Rank& rank, Endpoint& endpoint) {
  for (const Name& name : rank.gather(endpoint.name())) endpoint.insert(name);
  rank.while_waiting = [&endpoint] { endpoint.poll(); };
}

}  // namespace keel::client

#include "base/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstdint>

#include "base/clock.h"
#include "base/threads.h"

namespace keel {
namespace {

// A bitmap of atomics needs no lock, so fork may interrupt any thread at any point.
constexpr int kDescriptorLimit = 1 << 20;
std::atomic<uint64_t> marked[kDescriptorLimit / 64];
std::atomic<int> words_used{0};
unsigned generation = 0;

// A fork increments `forks` and then reads `guards`; a ForkGuard does the reverse. All four steps
// are sequentially consistent, so at least one side sees the other.
std::atomic<unsigned> forks{0};
std::atomic<unsigned> guards{0};

// The wait has a limit: a fork from a signal handler may hold a lock that a ForkGuard's owner is
// waiting for.
void await_guards() {
  ++forks;
  const Nanos deadline = now() + kSecond;
  for (Backoff backoff; guards != 0 && now() < deadline;) backoff.pause();
}

void enter_child() {
  forks = guards = 0;
  ++generation;
  for (int word = 0; word < words_used.load(); ++word)
    for (uint64_t bits = marked[word].exchange(0); bits != 0; bits &= bits - 1)
      close(word * 64 + std::countr_zero(bits));
}

void watch_forks() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(
        await_guards, [] { --forks; }, enter_child);
  });
}

}  // namespace

void close_on_fork(int fd) {
  if (fd < 0 || fd >= kDescriptorLimit) return;
  watch_forks();
  const int word = fd / 64;
  int used = words_used.load();
  while (used <= word && !words_used.compare_exchange_weak(used, word + 1)) {
  }
  marked[word].fetch_or(uint64_t{1} << (fd % 64));
}

void keep_on_fork(int fd) {
  if (fd >= 0 && fd < kDescriptorLimit) marked[fd / 64].fetch_and(~(uint64_t{1} << (fd % 64)));
}

unsigned fork_generation() {
  watch_forks();
  return generation;
}

ForkGuard::ForkGuard() {
  watch_forks();
  for (Backoff backoff; ++guards, forks != 0; backoff.pause()) --guards;
}

ForkGuard::~ForkGuard() { --guards; }

}  // namespace keel

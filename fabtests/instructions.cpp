// Takes 8-byte messages through each step of the fast path, for scripts/instructions to count. With
// an argument it does so between nodes, for scripts/verbs, and dumps each step's count itself.
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#include <atomic>
#include <cstdio>
#include <ctime>

#include "client/endpoint.h"

namespace {

using keel::client::Endpoint;

// scripts/instructions divides by their product.
constexpr int kCalls = 64;
constexpr int kRounds = 100;
constexpr int kWarmUpRounds = 10;
constexpr uint64_t kTag = 1;

// Once set, it is all that the coarse clock says.
timespec stopped_clock{};
std::atomic<int> held_threads{0};
std::atomic<bool> has_counted{false};
uint64_t sent = 0;
uint64_t received = 0;
fi_context2 context;
fi_cq_tagged_entry entries[100];

inline void expect(bool holds, const char* what) {
  if (!holds) [[unlikely]]
    throw keel::client::Failure(what);
}

// Each of these is counted whole, its own loop included.
[[gnu::noinline]] void count_post(fid_ep* endpoint, fi_addr_t from) {
  for (int i = 0; i < kCalls; ++i)
    expect(fi_trecv(endpoint, &received, 8, nullptr, from, kTag, 0, &context) == 0, "fi_trecv");
}

[[gnu::noinline]] void count_send(fid_ep* endpoint, fi_addr_t to) {
  for (int i = 0; i < kCalls; ++i)
    expect(fi_tinjectdata(endpoint, &sent, 8, 0, to, kTag) == 0, "fi_tinjectdata");
}

[[gnu::noinline]] void count_deliver(fid_cq* queue) {
  keel::client::Patience patience("the messages");
  for (ssize_t left = kCalls; left > 0; patience.spend())
    left -= std::max<ssize_t>(fi_cq_read(queue, entries, std::size(entries)), 0);
}

[[gnu::noinline]] void count_idle(fid_cq* queue) {
  for (int i = 0; i < kCalls; ++i) fi_cq_read(queue, entries, std::size(entries));
}

[[gnu::noinline]] void count_peek(fid_ep* endpoint, fid_cq* queue, fi_addr_t from) {
  for (int i = 0; i < kCalls; ++i) {
    const fi_msg_tagged call{nullptr, nullptr, 0, from, kTag, 0, &context, 0};
    fi_cq_err_entry error{};
    fi_trecvmsg(endpoint, &call, FI_PEEK | FI_COMPLETION);
    fi_cq_read(queue, entries, 1);
    expect(fi_cq_readerr(queue, &error, 0) == 1 && error.err == FI_ENOMSG, "a missed peek");
  }
}

// A counted poll finds its packets there already, so the network's speed does not matter.
void count_between_nodes(Endpoint& sender, fi_addr_t to, Endpoint& receiver, fi_addr_t from) {
  constexpr int kBatch = 16;
  constexpr int kBatches = 12;
  constexpr int kIdlePolls = 1024;
  for (const std::string step : {"warm-up", "send", "receive", "poll"}) {
    const auto repeat = [&](const char* own_step, int times, auto action) {
      const bool counts = step == own_step;
      if (counts) CALLGRIND_TOGGLE_COLLECT;
      for (int i = 0; i < times; ++i) action();
      if (counts) CALLGRIND_TOGGLE_COLLECT;
    };
    for (int batch = 0; batch < kBatches; ++batch) {
      ++sent;
      repeat("receive", kBatch, [&] {
        expect(fi_trecv(receiver.get(), &received, 8, nullptr, from, kTag, 0, &context) == 0,
               "fi_trecv");
      });
      repeat("send", kBatch,
             [&] { expect(fi_tinject(sender.get(), &sent, 8, to, kTag) == 0, "fi_tinject"); });
      // When the receiver's device has this one, it has those before it.
      keel::client::Request last;
      const fi_msg_tagged call{nullptr, nullptr, 0, to, kTag + 1, 0, &last, 0};
      expect(fi_tsendmsg(sender.get(), &call, FI_COMPLETION | FI_TRANSMIT_COMPLETE) == 0, "a send");
      sender.wait(last);
      keel::client::Patience patience("the messages");
      for (ssize_t left = kBatch; left > 0; patience.spend())
        repeat("receive", 1, [&] {
          left -= std::max<ssize_t>(fi_cq_read(receiver.queue(), entries, kBatch), 0);
        });
      expect(received == sent, "the wrong data was received");
      receiver.receive_now(from, nullptr, 0, kTag + 1);
      repeat("poll", kIdlePolls, [&] { fi_cq_read(receiver.queue(), entries, kBatch); });
      // This brings the sender its credit.
      keel::client::Request answer;
      sender.receive(to, nullptr, 0, kTag, answer);
      receiver.inject(from, nullptr, 0, kTag);
      sender.wait(answer);
    }
    const int count = kBatches * (step == "poll" ? kIdlePolls : kBatch);
    CALLGRIND_DUMP_STATS_AT((step + " " + std::to_string(count)).c_str());
  }
}

// Closing an endpoint waits for its progress thread.
struct ReleasesThreads {
  ~ReleasesThreads() {
    has_counted = true;
    has_counted.notify_all();
  }
};

}  // namespace

// keel does its chores at each tick of the coarse clock, so they would count for more on a slower
// host. NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved
extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t clock,
                                                            timespec* time) noexcept {
  if (clock != CLOCK_MONOTONIC_COARSE || stopped_clock.tv_sec == 0)
    return static_cast<int>(syscall(SYS_clock_gettime, clock, time));
  *time = stopped_clock;
  return 0;
}

// A progress thread sleeps here. If it could wake, it would take over whenever the host keeps the
// main thread waiting, and the sends that follow would pay for waking it.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved
extern "C" [[gnu::visibility("default")]] int ppoll(pollfd* set, nfds_t count,
                                                    const timespec* timeout,
                                                    const sigset_t* /*signals*/) {
  ++held_threads;
  has_counted.wait(false);
  return poll(set, count, timeout != nullptr ? 0 : -1);
}

int main(int count, char** /*arguments*/) try {
  Endpoint sender;
  Endpoint receiver;
  const ReleasesThreads at_the_end;
  const fi_addr_t to = sender.insert(receiver.name());
  const fi_addr_t from = receiver.insert(sender.name());
  keel::client::Request arrival;
  keel::client::Request departure;
  receiver.receive(from, &received, 8, kTag, arrival);
  sender.send(to, &sent, 8, kTag, departure);
  for (keel::client::Patience patience("a link"); !arrival.done || !departure.done;
       patience.spend()) {
    sender.poll();
    receiver.poll();
  }

  const int threads = count > 1 ? 0 : 2;
  for (keel::client::Patience patience("the progress threads"); held_threads != threads;
       patience.spend())
    usleep(100);

  clock_gettime(CLOCK_MONOTONIC_COARSE, &stopped_clock);
  if (count > 1) return count_between_nodes(sender, to, receiver, from), 0;
  for (int round = -kWarmUpRounds; round < kRounds; ++round) {
    if (round == 0) CALLGRIND_ZERO_STATS;
    ++sent;
    count_post(receiver.get(), from);
    count_send(sender.get(), to);
    count_deliver(receiver.queue());
    expect(received == sent, "the wrong data was received");
    count_idle(receiver.queue());
    count_peek(receiver.get(), receiver.queue(), from);
    sender.poll();
  }
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}

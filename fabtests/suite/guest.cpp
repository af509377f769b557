// The thread of asynchronous progress, as a guest in the application's process.
#include <rdma/providers/fi_log.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <random>

#include "fabtests/suite/suite.h"

using namespace keel::test;
using std::chrono::microseconds;
using std::chrono::milliseconds;

namespace {

// A field of the thread's status, or nothing if there is no such thread.
std::string thread_status(const std::string& field) {
  const pid_t thread = thread_named("keel-async");
  if (thread == 0) return {};
  const std::string status = read_file("/proc/self/task/" + std::to_string(thread) + "/status");
  const size_t start = status.find("\n" + field + ":") + field.size() + 2;
  return status.substr(start, status.find('\n', start) - start);
}

fi_keel_async_progress progress_of(const Endpoint& endpoint) {
  fi_keel_async_progress progress{sizeof progress, 0, {}};
  check(endpoint.domain_extension().async_progress(endpoint.domain(), &progress), "async_progress");
  return progress;
}

// Rank 0 increments a word of rank 1's until rank 1 has finished running `visit`.
void count_at_target(Rank& rank, Endpoint& endpoint, const std::function<void()>& visit) {
  const Shared shared(rank, endpoint, 8, 0);
  rank.barrier();
  if (rank.index == 1) {
    while_computing(rank, [&] {
      rank.wait_until("the thread to serve",
                      [&] { return endpoint.counter("async_progress_runs") != 0; });
      visit();
    });
    rank.reach(1);
  }
  for (uint64_t expected = pattern_word(0, 0); rank.step_of(1) == 0; ++expected) {
    const uint64_t one = 1;
    uint64_t fetched = 0;
    Request request;
    endpoint.fetch_add(1, one, fetched, shared.at(1), request);
    endpoint.wait(request);
    CHECK_EQ(fetched, expected);
  }
  rank.barrier();
}

// Calls of every kind, between pauses that are long enough for the thread to step in.
void come_and_go(Endpoint& endpoint) {
  std::mt19937 random(1);
  const size_t usual_pause = large(2000, 50000);
  size_t longest_pause = usual_pause;
  uint64_t runs = endpoint.counter("async_progress_runs");
  const uint64_t enough = runs + large(at_scale(30, 100), 5);
  Patience patience("the thread to step in");
  for (uint64_t round = 0; runs < enough; ++round) {
    patience.check_clock();
    Bytes in(random() % 2 == 0 ? 8 : 100 * kKiB, 0);
    const Bytes out(in.size(), round);
    Request requests[2];
    Window window{};
    const auto region = endpoint.open_region(in.data(), in.size(), FI_REMOTE_READ, window);
    const auto counter = open_counter(endpoint);
    endpoint.receive(1, in.data(), in.size(), 0, requests[0]);
    endpoint.send(1, out.data(), out.size(), 0, requests[1]);
    std::this_thread::sleep_for(microseconds(random() % longest_pause));
    for (Request& request : requests) endpoint.wait(request);
    CHECK(in.has(round));

    const uint64_t before = std::exchange(runs, endpoint.counter("async_progress_runs"));
    // Where ranks share a core, the thread keeps out of pauses that are under 50 ms.
    longest_pause = runs != before ? usual_pause : std::min<size_t>(2 * longest_pause, 200000);
    // The thread's run does not end while our polls only collect its completions.
    for (int polls = 0; runs == before && polls < 128; ++polls) endpoint.poll();
  }
}

}  // namespace

TEST_IN(kAll, the_thread_and_the_application_take_turns) {
  for (const fi_threading threading : {FI_THREAD_DOMAIN, FI_THREAD_SAFE}) {
    Options options;
    options.adjust_hints = [&](fi_info& hints) { hints.domain_attr->threading = threading; };
    run(2, [&](Rank& rank) {
      Endpoint endpoint(options);
      join(rank, endpoint);
      count_at_target(rank, endpoint, [&] { come_and_go(endpoint); });
    });
  }
}

TEST_IN(kShm, the_thread_does_without_membarrier_however_late_that_is_denied) {
  for (const bool from_the_start : {true, false}) {
    run(2, [&](Rank& rank) {
      if (from_the_start) deny_calls({SYS_membarrier});
      Endpoint endpoint;
      if (!from_the_start) deny_calls({SYS_membarrier});
      join(rank, endpoint);
      CHECK_EQ(std::string(progress_of(endpoint).status).find("membarrier") != std::string::npos,
               from_the_start);
      count_at_target(rank, endpoint, [&] { come_and_go(endpoint); });
    });
  }
}

TEST_IN(kAll, nothing_wakes_an_idle_process_and_no_signal_is_taken) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    exercise(endpoint, 1 - rank.index, 256 * kKiB);
    // Neither a posted receive nor a send that waits for one keeps it awake.
    static const Bytes bytes(kMiB, 0);
    Request requests[2];
    endpoint.receive(1 - rank.index, nullptr, 0, 1, requests[0]);
    endpoint.send(1 - rank.index, bytes.data(), bytes.size(), 2, requests[1]);
    while_computing(rank, [&] {
      rank.wait_until("a second with no wake-up", [&] {
        const std::string before = thread_status("voluntary_ctxt_switches");
        std::this_thread::sleep_for(milliseconds(1000));
        return !before.empty() && thread_status("voluntary_ctxt_switches") == before &&
               thread_status("State").find("sleeping") != std::string::npos;
      });
      rank.barrier();
    });
    const uint64_t blocked = std::stoull(thread_status("SigBlk"), nullptr, 16);
    for (int signal = 1; signal <= SIGRTMAX; ++signal)
      if (signal != SIGKILL && signal != SIGSTOP && (signal <= SIGSYS || signal >= SIGRTMIN))
        CHECK((blocked >> (signal - 1) & 1) != 0);
  });
}

// A wide atomic takes a lock, and fork could copy that lock into the child while it is held.
TEST_IN(kShm | kTcp, a_process_may_fork_while_it_is_being_served) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const auto add_wide = [](Endpoint& from, fi_addr_t to, Window window) {
      const long double zeros[128] = {};
      Request request;
      from.start("fi_atomic", request, [&] {
        return fi_atomic(from.get(), zeros, std::size(zeros), nullptr, to, window.address,
                         window.key, FI_LONG_DOUBLE, FI_ATOMIC_WRITE, &request);
      });
      return from.outcome(request);
    };
    const Shared shared(rank, endpoint, 2 * kKiB, 0);
    while (rank.index == 0 && rank.step_of(1) == 0)
      CHECK_EQ(add_wide(endpoint, 1, shared.at(1)), 0);
    if (rank.index == 0) return rank.barrier();
    while_computing(rank, [&] {
      rank.wait_until("the thread to serve",
                      [&] { return endpoint.counter("async_progress_runs") != 0; });
      for (int child = 0; child < 40; ++child) {
        run_job(
            1,
            [&](Rank& own) {
              CHECK(thread_status("State").empty());
              Endpoint fresh;
              join(own, fresh);
              CHECK_EQ(add_wide(fresh, 0, Shared(own, fresh, 2 * kKiB, 0).at(0)), 0);
            },
            std::chrono::seconds(30));
      }
    });
    rank.reach(1);
    rank.barrier();
  });
}

TEST_IN(kShm | kTcp, without_a_thread_the_domain_works_and_says_why) {
  run(2, [](Rank& rank) {
    deny_calls({SYS_clone, SYS_clone3}, EAGAIN);
    Endpoint endpoint;
    join(rank, endpoint);
    CHECK_EQ(progress_of(endpoint).works, 0);
    CHECK_HAS(progress_of(endpoint).status, "cannot start a thread");
    exercise(endpoint, 1 - rank.index, 16 * kMiB);
    rank.barrier();
    // A leak checker would need a thread too.
    endpoint.close();
    _exit(0);
  });
}

TEST_IN(kShm, the_applications_logger_is_called_only_on_its_own_thread) {
  run(2, [](Rank& rank) {
    static std::atomic<pid_t> stranger{0};
    static std::string logged;
    static constexpr auto note_caller = [] {
      if (gettid() != getpid()) stranger = gettid();
      return 1;
    };
    static fi_ops_log operations{
        sizeof operations,
        [](const fi_provider*, fi_log_level level, fi_log_subsys, uint64_t) {
          return note_caller() * (level == FI_LOG_WARN ? 1 : 0);
        },
        [](const fi_provider*, fi_log_level, fi_log_subsys, uint64_t, uint64_t*) {
          return note_caller();
        },
        [](const fi_provider*, fi_log_level, fi_log_subsys, const char*, int, const char* text) {
          note_caller();
          logged += text;
        }};
    static fid_logging logging{{}, &operations};
    check(fi_import_log(api_version(), 0, &logging), "fi_import_log");
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 0) {
      rank.await(1, 1);
      Request request;
      endpoint.write(1, &request, 8, {0, 0xbad}, request);
      CHECK_EQ(endpoint.outcome(request), FI_EKEYREJECTED);
      return rank.reach(1);
    }
    while_computing(rank, [&] { rank.reach(1), rank.await(0, 1); });
    CHECK_EQ(stranger.load(), 0);
    rank.wait_until("the warning",
                    [] { return logged.find("with key 0xbad") != std::string::npos; });
  });
}

TEST_IN(kVerbs, the_applications_monitor_is_called_only_on_its_own_thread) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kSize = 128 * kKiB;
    OwnMonitor monitor;
    check(fi_import_fid(&endpoint.domain()->fid, &monitor.hooks.fid, 0), "fi_import_fid");
    // So that each send begins within its call, and has a key.
    greet(endpoint, 1 - rank.index);
    Bytes bytes(kSize, rank.index);
    Request request;
    if (rank.index == 0) {
      for (uint64_t step = 1; step <= 2; ++step)
        rank.await(1, step), endpoint.send_now(1, bytes.data(), kSize);
      rank.reach(1);
    } else {
      // The first receive is begun by a call of ours, and so is cached.
      rank.reach(1);
      probe(endpoint, 0, 0, request);
      endpoint.receive_now(0, bytes.data(), kSize);
      endpoint.receive(0, bytes.data(), kSize, 0, request);
      while_computing(rank, [&] {
        monitor.hooks.import_ops->notify(&monitor.hooks, bytes.data(), kSize);
        rank.reach(2);
        rank.await(0, 1);
      });
      endpoint.wait(request);
      CHECK(bytes.has(0));
      CHECK_EQ(endpoint.counter("verbs_pipelined_bytes"), kSize);
      CHECK_EQ(endpoint.counter("mr_bytes"), 0);
      CHECK(endpoint.counter("mr_misses") == 1 && monitor.subscriptions == 0);
    }
    rank.barrier();
    CHECK(!monitor.was_called_elsewhere);
    check(fi_close(&monitor.hooks.fid), "fi_close");
  });
}

// Threads within one domain. ThreadSanitizer runs these too.
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <future>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

Options thread_safe(fi_progress progress) {
  Options options;
  options.wait_object = FI_WAIT_FD;
  options.adjust_hints = [progress](fi_info& hints) {
    hints.domain_attr->threading = FI_THREAD_SAFE;
    hints.domain_attr->data_progress = progress;
  };
  return options;
}

}  // namespace

// They share the regions, the cache and the device, and open and close beside each other's traffic.
TEST_IN(kAll, threads_with_an_endpoint_each_share_a_domain) {
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    run(1, [&](Rank&) {
      const Options options = thread_safe(progress);
      const Endpoint base(options);
      constexpr size_t kThreads = 4;
      const size_t lives = large(5, 1);
      std::vector<std::promise<Name>> names(kThreads * lives);
      std::vector<std::future<void>> threads;
      for (size_t thread = 0; thread < kThreads; ++thread) {
        threads.push_back(std::async(std::launch::async, [&, thread] {
          for (size_t life = 0; life < lives; ++life) {
            Endpoint endpoint(base, options);
            names[life * kThreads + thread].set_value(endpoint.name());
            std::future<Name> partner = names[life * kThreads + (thread ^ 1)].get_future();
            CHECK(partner.wait_for(std::chrono::seconds(90)) == std::future_status::ready);
            exercise(endpoint, endpoint.insert(partner.get()), 100 * kKiB);
            CHECK_THAT(endpoint.counter("messages_sent"), >, 0);
          }
        }));
      }
      for (auto& thread : threads) thread.get();
      CHECK_EQ(base.counter("rma_operations"), 6 * kThreads * lives);
    });
  }
}

TEST_IN(kShm | kTcp, threads_sleep_on_a_queue_and_a_counter_that_their_endpoints_share) {
  run(1, [](Rank&) {
    const Endpoint base(thread_safe(FI_PROGRESS_MANUAL));
    const auto counter = open_counter(base);
    constexpr size_t kThreads = 3;
    constexpr uint64_t kRounds = 300;
    std::vector<Owned<fid_ep>> endpoints;
    for (size_t i = 0; i < kThreads; ++i) {
      const Owned<fid_ep>& endpoint =
          endpoints.emplace_back(opened<fid_ep>("fi_endpoint", [&](fid_ep** object) {
            return fi_endpoint(base.domain(), const_cast<fi_info*>(&base.info()), object, nullptr);
          }));
      check(fi_ep_bind(endpoint.get(), &base.vector()->fid, 0), "fi_ep_bind");
      check(fi_ep_bind(endpoint.get(), &base.queue()->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
      check(fi_ep_bind(endpoint.get(), &counter->fid, FI_RECV), "fi_ep_bind");
      check(fi_enable(endpoint.get()), "fi_enable");
      Name name{};
      size_t size = sizeof name;
      check(fi_getname(&endpoint->fid, &name, &size), "fi_getname");
      CHECK_EQ(base.insert(name), i);
    }
    std::vector<uint64_t> received(kThreads * kRounds);
    std::vector<std::future<void>> threads;
    for (size_t own = 0; own < kThreads; ++own) {
      threads.push_back(std::async(std::launch::async, [&, own] {
        for (uint64_t round = 0; round < kRounds; ++round) {
          fid_ep* endpoint = endpoints[own].get();
          check(fi_trecv(endpoint, &received[own * kRounds + round], 8, nullptr, FI_ADDR_UNSPEC, 0,
                         0, nullptr),
                "fi_trecv");
          // Long enough for the others to fall asleep.
          if (round % 16 == own) std::this_thread::sleep_for(std::chrono::microseconds(300));
          const auto inject = [&] {
            return fi_tinject(endpoint, &round, sizeof round, (own + 1) % kThreads, 0);
          };
          ssize_t result = inject();
          // A first message waits for the TCP handshake, which the sleeping threads must drive.
          for (Patience patience("a connection"); result == -FI_EAGAIN && round == 0 && on_tcp();
               patience.spend())
            result = inject();
          check(result, "fi_tinject");
          CHECK_EQ(fi_cntr_wait(counter.get(), (round + 1) * kThreads, 60000), 0);
        }
      }));
      threads.push_back(std::async(std::launch::async, [&] {
        fi_cq_tagged_entry entry;
        for (uint64_t round = 0; round < kRounds; ++round)
          CHECK_EQ(fi_cq_sread(base.queue(), &entry, 1, nullptr, 60000), 1);
      }));
    }
    for (auto& thread : threads) thread.get();
    for (size_t i = 0; i < received.size(); ++i) CHECK_EQ(received[i], i % kRounds);
  });
}

// Under FI_THREAD_DOMAIN one thread makes the data calls, and takes no lock. The others touch all
// that it uses: its queue, its address vector, its peers and the regions that it serves.
TEST_IN(kAll, control_calls_are_thread_safe_beside_each_other_and_beside_data_calls) {
  for (const char* async_progress : {"on", "off"}) {
    const Setting progress("FI_KEEL_ASYNC_PROGRESS", async_progress);
    run(2, with_mr_mode(0), [](Rank& rank, Endpoint& endpoint) {
      const size_t rounds = large(300, 10);
      constexpr uint64_t kKey = 1000000;
      if (rank.index == 1) {
        const uint64_t word = 1;
        Request request;
        size_t landed = 0;
        for (Patience patience("the control calls"); rank.step_of(0) == 0; patience.spend()) {
          endpoint.write(0, &word, sizeof word, {0, kKey}, request);
          landed += endpoint.outcome(request) == 0 ? 1 : 0;
          endpoint.send_now(0, &word, sizeof word);
          endpoint.receive_now(0, nullptr, 0);
          if (landed != 0) rank.reach(1);
        }
        return endpoint.send_now(0, nullptr, 0);
      }
      Name peer{};
      size_t size = sizeof peer;
      check(fi_av_lookup(endpoint.vector(), 1, &peer, &size), "fi_av_lookup");
      const auto idle_queue = opened<fid_cq>("fi_cq_open", [&](fid_cq** object) {
        fi_cq_attr attributes{};
        return fi_cq_open(endpoint.domain(), &attributes, object, nullptr);
      });
      const std::function<void(size_t)> calls[] = {
          [&](size_t /*round*/) {
            const auto word = std::make_unique<uint64_t>();
            const auto region = opened<fid_mr>("fi_mr_reg", [&](fid_mr** object) {
              return fi_mr_reg(endpoint.domain(), word.get(), 8, FI_REMOTE_WRITE, 0, kKey, 0,
                               object, nullptr);
            });
            std::this_thread::sleep_for(std::chrono::microseconds(200));
          },
          [&](size_t /*round*/) {
            char letter = 0;
            Window window{};
            endpoint.open_region(&letter, 1, FI_REMOTE_READ, window);
            fi_addr_t index = endpoint.insert(peer);
            check(fi_av_remove(endpoint.vector(), &index, 1, 0), "fi_av_remove");
            endpoint.counter("messages_sent");
          },
          [&](size_t round) {
            const auto counter = open_counter(endpoint);
            const auto another = opened<fid_ep>("fi_endpoint", [&](fid_ep** object) {
              return fi_endpoint(endpoint.domain(), const_cast<fi_info*>(&endpoint.info()), object,
                                 nullptr);
            });
            fid_cq* queue = round % 2 == 0 ? endpoint.queue() : idle_queue.get();
            check(fi_ep_bind(another.get(), &endpoint.vector()->fid, 0), "fi_ep_bind");
            check(fi_ep_bind(another.get(), &queue->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
            check(fi_ep_bind(another.get(), &counter->fid, FI_RECV), "fi_ep_bind");
            check(fi_enable(another.get()), "fi_enable");
            std::this_thread::sleep_for(std::chrono::microseconds(100));
          }};
      std::vector<std::future<void>> threads;
      for (const auto& call : calls) {
        threads.push_back(std::async(std::launch::async, [&] {
          Patience patience("a write to land");
          for (size_t round = 0; round < rounds || rank.step_of(1) == 0; ++round)
            call(round), patience.check_clock();
        }));
      }
      const auto has_ended = [](const std::future<void>& thread) {
        return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      };
      for (Request request;; endpoint.send_now(1, nullptr, 0)) {
        uint64_t word = 0;
        endpoint.receive(1, &word, sizeof word, 0, request);
        for (Patience patience("a message"); !request.done; patience.spend()) {
          endpoint.poll();
          fi_cq_entry entry;
          CHECK_EQ(fi_cq_read(idle_queue.get(), &entry, 1), -FI_EAGAIN);
        }
        CHECK_EQ(request.error_text, "");
        if (word == 0) break;
        if (std::ranges::all_of(threads, has_ended)) rank.reach(1);
      }
      for (auto& thread : threads) thread.get();
    });
  }
}

// The delays sweep the close across the thread's first turn.
TEST_IN(kShm, a_domain_closes_whatever_its_thread_is_doing) {
  run(1, [](Rank& rank) {
    const Endpoint endpoint;
    const size_t threads = count_entries("/proc/self/task");
    for (int round = 0; round < 2000; ++round) {
      fid_domain* domain = nullptr;
      check(fi_domain(endpoint.fabric(), const_cast<fi_info*>(&endpoint.info()), &domain, nullptr),
            "fi_domain");
      const auto until = Clock::now() + std::chrono::nanoseconds(round % 400 * 250);
      while (Clock::now() < until) {
      }
      CHECK_EQ(fi_close(&domain->fid), 0);
    }
    rank.wait_until("the threads to end",
                    [&] { return count_entries("/proc/self/task") == threads; });
  });
}

// The thread gets the core only while the application sleeps, so the application takes every event
// of the connection. An inject then brings none.
TEST_IN(kShm, automatic_progress_serves_an_endpoint_whose_events_the_application_took) {
  run(1, [](Rank& rank) {
    pin_to_core(0);
    Endpoint endpoint(thread_safe(FI_PROGRESS_AUTO));
    const sched_param no_priority{};
    const pid_t thread = thread_named("keel-progress");
    CHECK(thread != 0 && sched_setscheduler(thread, SCHED_IDLE, &no_priority) == 0);
    const fi_addr_t self = endpoint.insert(endpoint.name());
    const Shared shared(rank, endpoint, 8, 1);
    greet(endpoint, self);
    const Bytes bytes(8, 2);
    const Window window = shared.at(0);
    endpoint.retry("fi_inject_write", [&] {
      return fi_inject_write(endpoint.get(), bytes.data(), 8, self, window.address, window.key);
    });
    // Reading a counter drives no progress, and takes the lock that orders the bytes.
    rank.wait_until("the put", [&] { return endpoint.counter("mapping_probes") != 0; });
    CHECK(shared.bytes.has(2));
  });
}

TEST_IN(kShm | kTcp, automatic_progress_survives_a_fork_and_stops_at_exit) {
  run(2, [](Rank& rank) {
    Endpoint endpoint(thread_safe(FI_PROGRESS_AUTO));
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) {
      // It keeps the other's thread busy to the end.
      while (endpoint.counter("peers_lost") == 0 && rank.step_of(0) < 2) {
        fi_tinject(endpoint.get(), nullptr, 0, 0, 1);
        endpoint.poll();
      }
      return;
    }
    for (size_t forks = 0; forks < unless_sanitized(50, 3); ++forks) {
      const pid_t child = fork();
      // A child that found a lock taken would wait for ever.
      if (child == 0) alarm(60), std::exit(0);
      int status = 0;
      CHECK(waitpid(child, &status, 0) == child);
      CHECK_EQ(status, 0);
    }
    const auto await_thread = [](void*, const char*, size_t size) {
      for (Patience patience("the thread's end");; patience.check_clock())
        if (thread_named("keel-progress") == 0) return static_cast<ssize_t>(size);
    };
    // This is flushed after every destructor has run.
    const cookie_io_functions_t at_the_very_end{nullptr, await_thread, nullptr, nullptr};
    std::fputc(0, fopencookie(nullptr, "w", at_the_very_end));
    std::exit(0);
  });
}

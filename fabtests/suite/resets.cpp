// Links that break while both endpoints live: TCP resets, and queue pairs in error.
#include <sys/uio.h>

#include <random>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// The link is broken first, so the packet never reaches the sender's kernel or device.
void inject_into_a_break(Endpoint& endpoint, const Bytes& bytes) {
  break_links();
  endpoint.inject(1, bytes.data(), bytes.size(), 0);
}

}  // namespace

// Both ends break their links at any moment, in a recovery too.
TEST_IN(kTcp | kVerbs, every_operation_takes_effect_once_through_many_breaks) {
  // A queue pair that has failed cannot say what became of a put that it served.
  run(2, with_mr_mode(0), [](Rank& rank, Endpoint& endpoint) {
    const CapturedErrors said;
    Traffic traffic(rank, endpoint, on_tcp() ? 3 * kMiB : 200 * kKiB);
    traffic.round();
    std::mt19937 random(rank.index);
    const uint64_t wanted = on_tcp() ? 100 : 10;
    while (rank.gather(endpoint.counter("outages_survived"))[0] < wanted) {
      size_t polls_left = random() % (size_t{1} << random() % 8);
      size_t breaks_left = 1 + random() % 3;
      traffic.round([&] {
        if (polls_left-- != 0 || breaks_left-- == 0) return;
        break_links();
        polls_left = random() % 64;
      });
    }
    traffic.round();
    CHECK(endpoint.counter("packets_replayed") > 0 &&
          path_counter(endpoint, "pipelined_bytes") > 0);
    CHECK(endpoint.counter("peers_lost") == 0 &&
          is_remote_path(endpoint.path(1 - rank.index).path));
    rank.wait_until("the copies to go", [&] { return endpoint.counter("replay_bytes") == 0; });
    CHECK_EQ(times_in(said.text(), "is reached again after"), 2);
    CHECK_HAS(said.text(), "(pid " + std::to_string(rank.pid_of(1 - rank.index)) + " on ");
  });
}

TEST_IN(kTcp | kVerbs, a_break_is_mended_while_both_applications_compute) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    Bytes bytes(200 * kKiB, rank.index);
    Request request;
    if (rank.index == 1) endpoint.receive(0, bytes.data(), bytes.size(), 0, request);
    while_computing(rank, [&] {
      rank.barrier();
      if (rank.index == 0) {
        break_links();
        endpoint.send(1, bytes.data(), bytes.size(), 0, request);
      }
      // keel's thread may be writing the buffer, so a plain read would be a data race.
      Bytes seen(bytes.size(), 1);
      const iovec to{seen.data(), seen.size()};
      const iovec from{bytes.data(), bytes.size()};
      rank.wait_until("the bytes", [&] {
        return process_vm_readv(getpid(), &to, 1, &from, 1, 0) > 0 && seen.has(0);
      });
      rank.barrier();
    });
    endpoint.wait(request);
    CHECK(endpoint.counter("peers_connected") == 2 && endpoint.counter("async_progress_runs") > 0);
  });
}

TEST_IN(kTcp | kVerbs, a_close_and_an_exit_send_again_what_a_break_has_lost) {
  for (const bool exits : {false, true}) {
    run(2, [&](Rank& rank) {
      const Setting silent = no_async_progress();
      std::optional<Endpoint> endpoint(std::in_place);
      join(rank, *endpoint);
      greet(*endpoint, 1 - rank.index);
      rank.barrier();
      Bytes bytes(100, rank.index);
      if (rank.index == 1) {
        endpoint->receive_now(0, bytes.data(), bytes.size());
        return CHECK(bytes.has(0) && endpoint->counter("peers_connected") == 2);
      }
      inject_into_a_break(*endpoint, bytes);
      CHECK_EQ(endpoint->counter("peers_connected"), 1);
      if (exits) std::exit(0);
    });
  }
}

TEST_IN(kTcp, a_job_that_had_a_break_ends_with_a_summary_and_another_does_not) {
  for (const bool breaks : {true, false}) {
    run(2, [&](Rank& rank) {
      const CapturedErrors said;
      {
        Endpoint endpoint;
        join(rank, endpoint);
        greet(endpoint, 1 - rank.index);
        rank.barrier();
        if (breaks && rank.index == 0) break_links();
        rank.barrier();
        greet(endpoint, 1 - rank.index);
        rank.wait_until("the recovery",
                        [&] { return endpoint.counter("outages_survived") == (breaks ? 1 : 0); });
        rank.barrier();
        rank.while_waiting = nullptr;
      }
      breaks ? CHECK_HAS(said.text(), "network faults survived: 1, the longest of ")
             : CHECK_EQ(said.text(), "");
    });
  }
}

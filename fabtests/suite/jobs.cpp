// keel-info --job, on programs that use libfabric itself. fabtests/scripts/jobs has those of MPI.
#include "fabtests/suite/hosts.h"

using namespace keel::test;

namespace {

// Runs `body` with an endpoint that has the launcher's variables. Rank 0 then looks at the others.
void run_ranked(size_t ranks, const Options& options,
                const std::function<void(Rank&, Endpoint&)>& body) {
  run(ranks, [&](Rank& rank) {
    setenv("PMI_RANK", std::to_string(rank.index).c_str(), 1);
    Endpoint endpoint(options);
    join(rank, endpoint);
    body(rank, endpoint);
  });
}

std::string job_of(const Rank& rank, size_t other, uid_t user = 0) {
  return run_keel_info({"--job", std::to_string(rank.pid_of(other))}, user);
}

// The others may not have begun to wait yet.
std::string await_finding(const Rank& rank, size_t other, const std::string& finding) {
  std::string shown;
  try {
    rank.wait_until("a finding", [&] {
      return (shown = job_of(rank, other)).find(finding) != std::string::npos;
    });
  } catch (const Failure&) {
    CHECK_HAS(shown, finding);
  }
  return shown;
}

std::string place_of(const Rank& rank, size_t other) {
  return "rank " + std::to_string(other) + " (" + host_name() + ", pid " +
         std::to_string(rank.pid_of(other)) + ")";
}

// Until rank 0 has reached that step.
void poll_until_step(Rank& rank, Endpoint& endpoint, uint64_t step) {
  for (Patience patience("a look"); rank.step_of(0) < step; patience.spend()) endpoint.poll();
}

}  // namespace

TEST_IN(kLong, a_crowd_in_a_cycle_is_a_deadlock) {
  run_ranked(65, {}, [](Rank& rank, Endpoint& endpoint) {
    Request request;
    if (rank.index != 0) {
      endpoint.receive(rank.index % 64 + 1, nullptr, 0, 0x2a, request);
      return poll_until_step(rank, endpoint, 1);
    }
    const std::string shown = await_finding(rank, 7,
                                            "deadlock: rank 1 -> 2 -> 3 -> 4 -> ... -> 64 -> 1 (64 "
                                            "in all); each waits in a receive with tag 0x2a\n");
    CHECK(shown.ends_with("status 1") && std::ranges::count(shown, '\n') < 16);
    rank.reach(1);
  });
}

TEST_IN(kShm | kSleeps, ranks_that_sleep_in_a_cycle_are_deadlocked_unless_a_thread_computes) {
  Options sleepy;
  sleepy.wait_object = FI_WAIT_UNSPEC;
  run_ranked(3, sleepy, [](Rank& rank, Endpoint& endpoint) {
    if (rank.index == 0) {
      await_finding(rank, 1, "deadlock: rank 1 -> 2 -> 1; each waits in a receive with tag 0x5\n");
      rank.reach(1);
      CHECK(await_finding(rank, 1, "\nother work of rank 2, ").ends_with("status 0"));
      return rank.reach(2);
    }
    Request request;
    endpoint.receive(3 - rank.index, nullptr, 0, 5, request);
    // The thread's wait must not poll.
    rank.while_waiting = nullptr;
    const std::jthread worker([&](const std::stop_token& stop) {
      rank.await(0, 1);
      while (rank.index == 2 && !stop.stop_requested()) continue;
    });
    fi_cq_tagged_entry entry;
    for (Patience patience("a look"); rank.step_of(0) < 2; patience.check_clock())
      fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 300);
  });
}

// Rank 1 posts more receives than an inspection lists, and its first is left out.
TEST_IN(kShm, a_receive_that_is_not_listed_may_end_a_cycle) {
  run_ranked(3, {}, [](Rank& rank, Endpoint& endpoint) {
    std::vector<Request> requests(40);
    if (rank.index == 0) {
      rank.while_waiting = nullptr;
      await_finding(rank, 1, "ranks 1-2 wait in a receive with tag 0x0 for " + place_of(rank, 0));
      return rank.reach(1);
    }
    for (Request& each : requests)
      if (rank.index == 1 || &each == &requests.front())
        endpoint.receive(rank.index == 2              ? 1
                         : &each == &requests.front() ? 0
                                                      : 2,
                         nullptr, 0, 0, each);
    poll_until_step(rank, endpoint, 1);
  });
}

TEST_IN(kShm | kTcp, a_dead_rank_is_told_from_one_that_has_closed) {
  run_ranked(4, {}, [](Rank& rank, Endpoint& endpoint) {
    Request requests[2];
    if (rank.index >= 2) greet(endpoint, 1);
    for (size_t other = 2; other < 4 && rank.index == 1; ++other) {
      greet(endpoint, other);
      endpoint.receive(other, nullptr, 0, 0, requests[other - 2]);
    }
    rank.barrier();
    if (rank.index == 3) rank.kill(3);
    if (rank.index == 1) {
      rank.wait_until("both to be lost", [&] { return endpoint.counter("peers_lost") == 2; });
      CHECK_EQ(endpoint.counter("peers_failed"), 1);
      rank.reach(1);
      poll_until_step(rank, endpoint, 1);
    }
    if (rank.index != 0) return;
    rank.await(1, 1);
    const std::string shown =
        await_finding(rank, 1,
                      "rank 1 waits in a receive with tag 0x0 for " + place_of(rank, 2) +
                          ", which has finished with libfabric\n");
    CHECK(shown.starts_with(place_of(rank, 3) + " has died\n") && shown.ends_with("status 1"));
    rank.reach(1);
  });
}

// keel-info is given the PID of the stopped rank.
TEST_IN(kShm | kSleeps, silent_ranks_are_all_named) {
  run(6, [](Rank& rank) {
    setenv("PMI_RANK", std::to_string(rank.index).c_str(), 1);
    if (rank.index != 0) setenv("FI_KEEL_ASYNC_PROGRESS", "off", 1);
    Endpoint endpoint;
    join(rank, endpoint);
    for (size_t other = 1; other < rank.size && rank.index == 0; ++other) greet(endpoint, other);
    if (rank.index != 0) greet(endpoint, 0);
    rank.barrier();
    rank.while_waiting = nullptr;
    rank.barrier();
    if (rank.index != 0) return rank.await(0, 1);
    while_stopped(rank, 1, [&] {
      const std::string shown = job_of(rank, 1);
      CHECK(shown.starts_with(place_of(rank, 1) +
                              " is stopped, by a signal or a debugger\nranks 2-5 ("));
      CHECK_HAS(shown, ") have stopped reading, though the host answers");
    });
    rank.reach(1);
  });
}

// The first host never inserts the second's address, and knows it only by its connection.
TEST_IN(kHosts, a_job_is_followed_to_a_host_that_has_only_connected) {
  run_hosts([](Host& host) {
    Rank& rank = host.rank;
    host.add_network("lan", "198.51.100.N/24");
    CHECK(unshare(CLONE_NEWUTS) == 0 && sethostname(rank.index == 0 ? "near" : "fa\033r", 4) == 0);
    setenv("PMI_RANK", std::to_string(rank.index).c_str(), 1);
    Endpoint endpoint(with_auth_key("of this job"));
    const Name first = rank.gather(endpoint.name()).front();
    const std::string payload = "confidential";
    if (rank.index == 1) {
      endpoint.send_now(endpoint.insert(first), payload.data(), payload.size(), 7);
      rank.reach(1);
      return rank.await(0, 1);
    }
    rank.while_waiting = [&] { endpoint.poll(); };
    rank.wait_until("the message", [&] { return endpoint.counter("messages_received") == 1; });
    const std::string json = run_keel_info({"--json", "--job=" + std::to_string(getpid())});
    for (const char* part :
         {R"("host": "fa?r")", R"("bytes_sent": 12,)", R"("path": "TCP")", "status 0"})
      CHECK_HAS(json, part);
    CHECK(json.find(payload) == std::string::npos);
    rank.reach(1);
  });
}

TEST_IN(kContainers, only_the_same_user_and_root_may_look_at_a_job) {
  run(3, [](Rank& rank) {
    std::optional<Endpoint> endpoint;
    if (rank.index != 0) become_user(some_user() + static_cast<unsigned>(rank.index));
    if (rank.index == 2) enter_namespaces(CLONE_NEWNET);
    if (rank.index != 0) endpoint.emplace();
    rank.barrier();
    if (rank.index == 0) {
      // Rank 2 is in a rootless container.
      CHECK_HAS(job_of(rank, 2), "1 process on 1 host");
      CHECK_HAS(run_keel_info({"--job"}, some_user() + 2),
                " " + std::to_string(rank.pid_of(2)) + " ");
      CHECK_HAS(job_of(rank, 1, some_user()), "it answers only its own user, and root\nstatus 1");
      CHECK_HAS(run_keel_info({"--job"}, some_user()), "no process of this user");
    }
    rank.barrier();
  });
}

// keel-info --inspect, on processes that hang in known ways.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

std::string inspection_of(const Rank& rank, size_t other, const char* option = nullptr,
                          uid_t user = 0) {
  return keel_info(std::to_string(rank.pid_of(other)), option, user);
}

// A socket with the name of an endpoint of that process.
int listen_as(pid_t pid) {
  const int listener =
      abstract_socket("keel-inspect-" + std::to_string(pid) + "-0", SOCK_STREAM, bind);
  CHECK(listen(listener, 1) == 0);
  return listener;
}

}  // namespace

TEST_IN(kShm | kTcp, inspection_finds_the_near_misses_of_a_process_that_makes_no_more_calls) {
  const Setting launcher("PMI_RANK", "5");
  run(2, with_mr_mode(0), [](Rank& rank, Endpoint& endpoint) {
    const std::string payload = "confidential";
    Bytes bytes(600 * kKiB, 1);
    Request requests[3];
    if (rank.index == 0) {
      for (const uint64_t tag : {0xa1, 0xb00})
        endpoint.send_now(1, payload.data(), payload.size(), tag);
      for (int i = 0; i < 100; ++i) endpoint.send_now(1, nullptr, 0, 0xa1);
    } else {
      endpoint.receive(0, bytes.data(), 100, 0xa2, requests[0], 0xf0000);
      endpoint.receive(1, bytes.data(), 200, 0xb00, requests[1]);
      endpoint.send(0, bytes.data(), bytes.size(), 0xc3, requests[2]);
    }
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) {
      while_computing(rank, [&] { rank.reach(1), rank.await(0, 1); });
      return endpoint.wait(requests[2]);
    }
    rank.await(1, 1);
    const std::string text = inspection_of(rank, 1);
    const std::string peer =
        "peer 0 (rank 5, pid " + std::to_string(getpid()) + " on " + host_name() + ")";
    for (const std::string& expected : std::initializer_list<std::string>{
             " rank=5 endpoint fi_keel://",
             "likely cause: a message from " + peer +
                 " with tag 0xa1 misses a receive only by its tag: "
                 "that wants tag 0xa2 and ignores 0xf0000\n",
             "with tag 0xb00 misses a receive only by its source: that wants peer 1",
             "posted receives: 2, 300 bytes\n    source " + peer + ", size 100, age_s ",
             "unexpected messages: 102, 24 bytes\n", "    and more; 102 for " + peer + "\n",
             "operation send, " + peer + ", size 614400, tag 0xc3, waits_for a matching receive\n",
             peer + ", state ready, path ", " messages_received=103 ", "status 0"})
      CHECK_HAS(text, expected);
    const std::string json = inspection_of(rank, 1, "--json");
    CHECK_HAS(json, "\"ignore\": \"0xf0000\"");
    CHECK((text + json).find(payload) == std::string::npos &&
          (text + json).find('#') == std::string::npos);
    CHECK_HAS(keel_info("all"), " pid=" + std::to_string(rank.pid_of(1)) + " rank=5 ");
    rank.wait_until("the ages to grow", [&] {
      const std::string later = inspection_of(rank, 1);
      return later.find("age_s 0") == std::string::npos &&
             later.find("size 100, age_s 2") != std::string::npos;
    });
    rank.reach(1);
    endpoint.receive_now(1, bytes.data(), bytes.size(), 0xc3);
  });
}

TEST_IN(kShm | kTcp | kSleeps,
        inspection_names_a_stopped_process_and_its_peer_sees_it_not_reading) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) return endpoint.receive_now(0, nullptr, 0);
    Request request;
    while_stopped(rank, 1, [&] {
      // More connections than the stopped process's listen backlog holds.
      for (int time = 0; time < 8; ++time) CHECK_HAS(inspection_of(rank, 1), ": it is stopped, ");
      CHECK_HAS(inspection_of(rank, 1), "status 1");
      send_with(endpoint, 1, nullptr, 0, 0, request, FI_DELIVERY_COMPLETE);
      rank.wait_until("the silence to show", [&] {
        return inspection_of(rank, 0).find("likely cause: " + peer_name(rank, 1) +
                                           " has stopped reading") != std::string::npos;
      });
      CHECK_HAS(inspection_of(rank, 0), "waits_for the peer's answer");
    });
    endpoint.wait(request);
  });
}

TEST_IN(kShm, inspection_shows_a_lack_of_credit_at_both_ends) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    // A receiver that polls would grant an overdraft.
    while_computing(rank, [&] { rank.barrier(), rank.index == 1 ? rank.await(0, 1) : void(); });
    if (rank.index == 1) return;
    rank.wait_until("the credit to run out", [&] {
      return fi_tinject(endpoint.get(), nullptr, 0, 1, 0), endpoint.counter("credit_waits") != 0;
    });
    endpoint.poll();
    CHECK_HAS(inspection_of(rank, 0), "likely cause: " + peer_name(rank, 1) + " gives no credit");
    rank.wait_until("the receiver to hear of it", [&] {
      return inspection_of(rank, 1).find("likely cause: " + peer_name(rank, 0) +
                                         " is out of credit") != std::string::npos;
    });
    rank.reach(1);
  });
}

TEST_IN(kShm | kSleeps, a_process_with_no_thread_is_inspected_only_while_it_polls) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& /*endpoint*/) {
    if (rank.index == 1)
      return rank.await(0, 1), while_computing(rank, [&] { rank.reach(1), rank.await(0, 2); });
    CHECK_HAS(inspection_of(rank, 1), "posted receives: 0\n");
    rank.reach(1);
    rank.await(1, 1);
    CHECK_HAS(inspection_of(rank, 1), "did not answer in 3 s");
    CHECK_HAS(keel_info(std::to_string(getppid())), "it has no keel endpoint");
    rank.reach(2);
  });
}

TEST_IN(kContainers, only_the_same_user_and_root_may_inspect) {
  run(2, [](Rank& rank) {
    if (rank.index == 1) become_user(some_user());
    std::optional<Endpoint> endpoint;
    if (rank.index == 1) endpoint.emplace();
    rank.barrier();
    if (rank.index == 0) {
      for (const uid_t user : {0U, some_user()})
        CHECK_HAS(inspection_of(rank, 1, nullptr, user), "posted receives: 0");
      CHECK_HAS(inspection_of(rank, 1, nullptr, some_user() + 1),
                "it answers only its own user, and root\nstatus 1");
      CHECK_HAS(keel_info("all", nullptr, some_user() + 1), "no process of this user");
    }
    rank.barrier();
  });
}

// In a user namespace with no map, every user appears as `nobody`.
TEST_IN(kContainers, the_user_nobody_may_inspect_where_it_can_be_told_from_others) {
  constexpr uid_t kNobody = 65534;
  run(3, [](Rank& rank) {
    std::optional<Endpoint> endpoint;
    if (rank.index != 0) become_user(kNobody);
    if (rank.index == 2) CHECK(unshare(CLONE_NEWUSER) == 0);
    if (rank.index != 0) endpoint.emplace();
    rank.barrier();
    if (rank.index == 0) {
      // The suite may itself be in a user namespace.
      const bool maps_all = read_file("/proc/self/uid_map").find("4294967295") != std::string::npos;
      CHECK_HAS(inspection_of(rank, 1, nullptr, kNobody),
                maps_all ? "posted receives: 0" : "it answers only its own user");
      CHECK_HAS(inspection_of(rank, 2, nullptr, some_user() + 1), "it answers only its own user");
    }
    rank.barrier();
  });
}

// Rank 1 is in a rootless container, and rank 2 in a network namespace of root's.
TEST_IN(kContainers, inspection_reaches_into_containers) {
  run(3, [](Rank& rank) {
    std::optional<Endpoint> endpoint;
    if (rank.index == 2) CHECK(unshare(CLONE_NEWNET) == 0);
    if (rank.index != 0) become_user(some_user());
    if (rank.index == 1) enter_namespaces(CLONE_NEWNET);
    if (rank.index != 0) endpoint.emplace();
    rank.barrier();
    if (rank.index == 0) {
      const auto pid = [&](size_t other) { return "pid=" + std::to_string(rank.pid_of(other)); };
      for (const size_t other : {1, 2}) {
        CHECK_HAS(inspection_of(rank, other), "posted receives: 0");
        CHECK_HAS(keel_info("all"), pid(other) + " endpoint ");
      }
      const std::string as_user = keel_info("all", nullptr, some_user());
      CHECK_HAS(as_user, pid(1) + " endpoint ");
      CHECK_HAS(as_user, pid(2) + ": only root may enter its network namespace");
      CHECK_HAS(keel_info("all", nullptr, some_user() + 1), "no process of this user");
    }
    rank.barrier();
  });
}

TEST_IN(kLong, inspection_needs_no_free_descriptor) {
  run(2, {}, [](Rank& rank, Endpoint& /*endpoint*/) {
    std::optional<Shortage> shortage;
    if (rank.index == 1) shortage.emplace(RLIMIT_NOFILE, 0);
    rank.barrier();
    for (int time = 0; time < 3 && rank.index == 0; ++time)
      CHECK_HAS(inspection_of(rank, 1), "posted receives: 0");
    rank.barrier();
  });
}

TEST_IN(kShm | kSleeps, inspection_tells_an_unread_rendezvous_from_an_unmatched_one) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(600 * kKiB, 1);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) return endpoint.receive_now(0, bytes.data(), bytes.size());
    Request request;
    while_stopped(rank, 1, [&] {
      endpoint.send(1, bytes.data(), bytes.size(), 0, request);
      rank.wait_until("the silence to show", [&] {
        return inspection_of(rank, 0).find("likely cause: " + peer_name(rank, 1) +
                                           " has stopped reading") != std::string::npos;
      });
    });
    endpoint.wait(request);
  });
}

TEST_IN(kShm, a_full_backlog_is_blamed_on_its_owner_and_not_on_the_pid_in_its_name) {
  run(2, {}, [](Rank& rank, Endpoint& /*endpoint*/) {
    if (rank.index == 1) return;
    listen_as(rank.pid_of(1));
    for (int time = 0; time < 4; ++time) CHECK_HAS(inspection_of(rank, 1), "status 0");
    CHECK_HAS(keel_info("all"), "pid=" + std::to_string(getpid()) + ": it did not answer");
  });
}

TEST_IN(kShm, what_an_inspected_process_says_stays_text) {
  run(1, [](Rank& rank) {
    const int listener = listen_as(getpid());
    const auto shown_for = [&](const std::string& answer, const char* option = nullptr) {
      const std::jthread process([&] {
        const int caller = accept(listener, nullptr, nullptr);
        send(caller, answer.data(), answer.size(), MSG_NOSIGNAL);
        close(caller);
      });
      return inspection_of(rank, 0, option);
    };
    const std::string hostile =
        R"({"host": "\u001b[2J\n\u009b", "posted": {"entries": [{"\u0007": [1]}, 2]}, "peers": 3})";
    for (const char* option : {"--json", static_cast<const char*>(nullptr)}) {
      const std::string shown = shown_for(hostile, option);
      CHECK_HAS(shown, R"(\u001b[2J\n\u009b)");
      CHECK(shown.find_first_of("\x1b\x07\x9b") == std::string::npos &&
            shown.ends_with("status 0"));
    }
    CHECK_HAS(shown_for("\xff"), "its answer is not a snapshot\nstatus 1");
    CHECK_HAS(shown_for("{\"host\":" + std::string(200000, '[') + std::string(200000, ']') + "}"),
              "status 0");
  });
}

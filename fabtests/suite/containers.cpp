// Which path two processes get under each kind of isolation, and why.
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <fstream>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr const char* kYama = "/proc/sys/kernel/yama/ptrace_scope";

struct Expected {
  fi_keel_path path;
  const char* reason;
};
constexpr Expected kSingleCopy{FI_KEEL_PATH_SINGLE_COPY,
                               "a trial read of the peer's memory succeeded"};

void check_path(Endpoint& endpoint, fi_addr_t peer, Expected expected) {
  const uint64_t before = direct_bytes(endpoint);
  exercise(endpoint, peer, 16 * kMiB);
  const fi_keel_peer found = endpoint.path(peer);
  CHECK_HAS(found.reason, expected.reason);
  CHECK_EQ(found.path, expected.path);
  const uint64_t direct = direct_bytes(endpoint) - before;
  expected.path == FI_KEEL_PATH_SHARED_MEMORY ? CHECK_EQ(direct, 0)
                                              : CHECK_THAT(direct, >=, 32 * kMiB);
}

// Single copy is forced on, which shows both that it runs and that it still falls back.
void expect_pair(const std::function<void(size_t rank)>& isolate, Expected first, Expected second) {
  run(2, [&](Rank& rank) {
    unsetenv("FI_KEEL_TRANSPORTS");
    setenv("FI_KEEL_SINGLE_COPY", "on", 1);
    isolate(rank.index);
    Endpoint endpoint;
    join(rank, endpoint);
    check_path(endpoint, 1 - rank.index, rank.index == 0 ? first : second);
    rank.barrier();
  });
}

void expect_pair(const std::function<void(size_t rank)>& isolate, Expected both) {
  expect_pair(isolate, both, both);
}

// For ranks that share a user namespace, and so may still copy.
void in_user_namespace(const std::function<void()>& body) {
  run(1, [&](Rank&) {
    enter_namespaces(0);
    body();
  });
}

void share_nothing(int more_namespaces) {
  enter_namespaces(CLONE_NEWNS | CLONE_NEWIPC | more_namespaces);
  mount_tmpfs("/dev/shm");
}

void hide_rdma_devices() { mount_tmpfs("/sys/class"); }

}  // namespace

TEST_IN(kContainers, plain_processes_use_single_copy) {
  expect_pair([](size_t) { become_user(some_user()); }, kSingleCopy);
}

TEST_IN(kContainers, sibling_user_namespaces_copy_through_shared_memory) {
  expect_pair([](size_t) { enter_namespaces(0); },
              {FI_KEEL_PATH_SHARED_MEMORY, "another user namespace"});
}

TEST_IN(kContainers, of_three_ranks_only_the_two_in_one_user_namespace_use_single_copy) {
  run(3, [](Rank& rank) {
    setenv("FI_KEEL_SINGLE_COPY", "on", 1);
    if (rank.index != 1) enter_namespaces(0);
    rank.barrier();
    if (rank.index == 1) enter_user_namespace_of(rank.pid_of(0));
    Endpoint endpoint;
    join(rank, endpoint);
    for (size_t absent = 0; absent < 3; ++absent) {
      const Expected apart{FI_KEEL_PATH_SHARED_MEMORY, "another user namespace"};
      if (rank.index != absent)
        check_path(endpoint, 3 - absent - rank.index, absent == 2 ? kSingleCopy : apart);
      rank.barrier();
    }
  });
}

// The ranks are forks of one process, so their memory is laid out alike.
TEST_IN(kContainers, two_processes_that_are_both_pid_1_do_not_read_themselves) {
  expect_pair([](size_t) { enter_namespaces(CLONE_NEWPID), CHECK_EQ(getpid(), 1); },
              {FI_KEEL_PATH_SHARED_MEMORY, "another PID namespace"});
}

TEST_IN(kContainers, separate_networks_meet_in_dev_shm) {
  in_user_namespace([] {
    expect_pair([](size_t) { CHECK(unshare(CLONE_NEWNET) == 0); },
                {FI_KEEL_PATH_SINGLE_COPY, "meeting directory"});
  });
}

TEST_IN(kContainers, separate_dev_shm_and_ipc_meet_in_the_network_namespace) {
  expect_pair([](size_t) { share_nothing(0); },
              {FI_KEEL_PATH_SHARED_MEMORY, "same node and network namespace"});
}

TEST_IN(kContainers, with_user_pid_and_network_separate_a_directory_is_enough) {
  const Expected expected{
      FI_KEEL_PATH_SHARED_MEMORY,
      "meeting directory; no single copy: the peer is in another PID namespace"};
  expect_pair([](size_t) { enter_namespaces(CLONE_NEWPID | CLONE_NEWNET); }, expected);
  const TemporaryDirectory directory;
  expect_pair(
      [&](size_t) {
        setenv("FI_KEEL_SHM_DIR", directory.path.c_str(), 1);
        share_nothing(CLONE_NEWPID | CLONE_NEWNET);
      },
      expected);
  CHECK_EQ(count_entries(directory.path), 0);
}

TEST_IN(kContainers, with_nothing_shared_the_error_says_what_to_share) {
  run(2, [](Rank& rank) {
    unsetenv("FI_KEEL_TRANSPORTS");
    share_nothing(CLONE_NEWNET);
    hide_rdma_devices();
    Endpoint endpoint;
    join(rank, endpoint);
    const CapturedErrors said;
    expect_failure(
        endpoint, 1 - rank.index, FI_EHOSTUNREACH,
        "shares neither a network namespace nor the directory /dev/shm (FI_KEEL_SHM_DIR) with this "
        "process, and no RDMA device was found, and TCP does not reach the peer at 127.0.0.1");
    CHECK_HAS(said.text(), "cannot reach peer");
    rank.barrier();
  });
}

// To the sender, a peer that shares nothing looks like one that has closed.
TEST_IN(kContainers, an_inject_to_a_live_peer_that_shares_nothing_is_not_dropped) {
  run(2, [](Rank& rank) {
    share_nothing(CLONE_NEWNET);
    Endpoint endpoint;
    join(rank, endpoint);
    const CapturedErrors said;
    CHECK_HAS(thrown_by([&] { endpoint.inject(1 - rank.index, nullptr, 0, 0); }), "fi_tinject");
    CHECK_EQ(endpoint.counter("injects_dropped"), 0);
    CHECK_HAS(said.text(), "shares neither a network namespace nor the directory");
    rank.barrier();
  });
}

// Soft RoCE works only in the first network namespace, so there the ranks share that, and what
// keeps them from shared memory is that they are different users.
TEST_IN(kDisposable, peers_that_cannot_share_memory_use_verbs) {
  expect_pair(
      [](size_t rank) {
        CHECK(unshare(CLONE_NEWNS | CLONE_NEWIPC) == 0);
        mount_tmpfs("/dev/shm");
        become_user(some_user() + static_cast<unsigned>(rank));
      },
      {FI_KEEL_PATH_VERBS, "another user; give both the same auth_key; through rxe"});
}

TEST_IN(kContainers, a_seccomp_filter_stops_single_copy_in_its_own_direction) {
  expect_pair([](size_t rank) { rank == 0 ? deny_single_copy() : void(); },
              {FI_KEEL_PATH_SHARED_MEMORY, "a seccomp filter refuses"}, kSingleCopy);
}

TEST_IN(kContainers, a_process_that_is_not_dumpable_is_not_read) {
  expect_pair(
      [](size_t rank) {
        become_user(some_user());
        if (rank == 1) prctl(PR_SET_DUMPABLE, 0);
      },
      {FI_KEEL_PATH_SHARED_MEMORY, "the peer is not dumpable"}, kSingleCopy);
}

// Scope 3 cannot be undone, so the VM runs this last.
TEST_IN(kDisposable, yama_scopes_above_0_copy_through_shared_memory) {
  for (const char* scope : {"0", "1", "2", "3"}) {
    write_file(kYama, scope);
    const std::string reason = std::string("Yama ptrace_scope is ") + scope;
    expect_pair(
        [](size_t) { become_user(some_user()); },
        scope[0] == '0' ? kSingleCopy : Expected{FI_KEEL_PATH_SHARED_MEMORY, reason.c_str()});
  }
}

TEST_IN(kContainers, permission_lost_within_a_message_loses_nothing) {
  const Setting silent = no_async_progress();
  // In the opening rounds, the first large message is pipelined, the second read, the third split.
  for (size_t lost_at = 0; lost_at < 3; ++lost_at) {
    for (const size_t loser : {0, 1}) {
      run_pair([&](Rank& rank, Endpoint& endpoint) {
        CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
        for (size_t round = 0; round < 6; ++round) {
          Bytes bytes(16 * kMiB, rank.index == 0 ? round : 99);
          Request request;
          if (rank.index == 0) endpoint.send(1, bytes.data(), bytes.size(), round, request);
          if (rank.index == 1) probe(endpoint, 0, round, request);
          if (round == lost_at && rank.index == loser) deny_single_copy();
          if (rank.index == 1)
            endpoint.receive(0, bytes.data(), bytes.size(), 0, request, UINT64_MAX);
          endpoint.wait(request);
          CHECK(bytes.has(round) && (rank.index == 0 || request.entry.tag == round));
        }
        if (rank.index == 1) CHECK_EQ(endpoint.counter("messages_received"), 6);
        if (rank.index == 1 && loser == 1)
          CHECK_HAS(endpoint.path(0).reason, "permission was lost: a seccomp filter");
        exercise(endpoint, 1 - rank.index, 16 * kMiB);
      });
    }
  }
}

// The target does the copy, and learns of the loss only when it tries.
TEST_IN(kContainers, permission_lost_with_an_rma_pending_loses_nothing) {
  const Setting silent = no_async_progress();
  for (const bool writes : {true, false}) {
    run_pair_with("FI_KEEL_SINGLE_COPY", "on", [&](Rank& rank, Endpoint& endpoint) {
      CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
      const Shared shared(rank, endpoint, 16 * kMiB, 1);
      Bytes bytes(16 * kMiB, 2);
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.barrier();
      Request request;
      if (rank.index == 1) deny_single_copy();
      if (rank.index == 0)
        writes ? endpoint.write(1, bytes.data(), bytes.size(), shared.at(1), request)
               : endpoint.read(1, bytes.data(), bytes.size(), shared.at(1), request);
      rank.barrier();
      rank.while_waiting = polling;
      if (rank.index == 0) endpoint.wait(request);
      rank.barrier();
      CHECK(rank.index == 0 ? bytes.has(writes ? 2 : 1) : shared.bytes.has(writes ? 2 : 1));
      CHECK_EQ(endpoint.counter("shm_pipelined_bytes"), 16 * kMiB);
      if (rank.index == 1) CHECK_HAS(endpoint.path(0).reason, "permission was lost");
    });
  }
}

TEST_IN(kContainers, a_small_or_full_dev_shm_does_not_matter) {
  for (const bool full : {false, true}) {
    run(1, [&](Rank&) {
      enter_namespaces(CLONE_NEWNS);
      mount_tmpfs("/dev/shm", full ? "1m,nr_inodes=2" : "1m");
      if (full)
        CHECK(!(std::ofstream("/dev/shm/filler") << std::string(2 * kMiB, 'x') << std::flush));
      expect_pair([](size_t) {}, kSingleCopy);
    });
  }
}

TEST_IN(kContainers, two_jobs_with_equal_pids_and_host_names_stay_apart) {
  run(2, [](Rank& job) {
    enter_namespaces(CLONE_NEWPID | CLONE_NEWUTS);
    CHECK(sethostname("twin", 4) == 0);
    setenv("FI_KEEL_SINGLE_COPY", "on", 1);
    run(2, [&](Rank& rank) {
      CHECK_EQ(getpid(), 2 + rank.index);
      // An endpoint's thread would take the next number.
      rank.barrier();
      Endpoint endpoint;
      join(rank, endpoint);
      if (rank.index == 0) job.barrier();
      check_path(endpoint, 1 - rank.index, kSingleCopy);
      Bytes bytes(kMiB, rank.index == 0 ? job.index : 9);
      rank.index == 0 ? endpoint.send_now(1, bytes.data(), kMiB)
                      : endpoint.receive_now(0, bytes.data(), kMiB);
      CHECK(bytes.has(job.index));
      if (rank.index == 0) job.barrier();
      rank.barrier();
    });
  });
}

TEST_IN(kContainers, another_user_needs_the_same_auth_key) {
  CHECK_EQ(geteuid(), 0);
  run(2, [](Rank& rank) {
    become_user(some_user() + rank.index);
    Endpoint plain;
    join(rank, plain);
    expect_failure(plain, 1 - rank.index, FI_EACCES, "another user; give both the same auth_key");
    Endpoint endpoint(with_auth_key("open sesame"));
    join(rank, endpoint);
    check_path(endpoint, 1 - rank.index, {FI_KEEL_PATH_SHARED_MEMORY, "no single copy"});
    rank.barrier();
  });
}

// The caller sees the user that opened the socket, so here only the callee can refuse.
TEST_IN(kContainers, an_endpoint_refuses_a_caller_of_another_user) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    if (rank.index == 1) become_user(some_user());
    rank.barrier();
    Request request;
    if (rank.index == 0) {
      send_with(endpoint, 1, nullptr, 0, 0, request, FI_DELIVERY_COMPLETE);
      CHECK(endpoint.outcome(request) != 0);
    }
    rank.barrier();
    CHECK(endpoint.counter("peers_connected") == 0 && endpoint.counter("messages_received") == 0);
    // Its meeting file is root's.
    if (rank.index == 1) rank.kill(1);
  });
}

TEST_IN(kContainers, another_node_without_a_device_gets_a_plain_answer) {
  run(1, [](Rank&) {
    unsetenv("FI_KEEL_TRANSPORTS");
    enter_namespaces(CLONE_NEWNS | CLONE_NEWNET);
    hide_rdma_devices();
    Endpoint endpoint;
    expect_failure(endpoint, insert_other_node(endpoint), FI_EHOSTUNREACH,
                   "the peer is on another node, and no RDMA device was found");
  });
}

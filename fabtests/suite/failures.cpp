// Peers that die, stop, close and restart.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <optional>
#include <random>

#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;
using std::chrono::milliseconds;

namespace {

// Counts completions by context, to show that each operation has exactly one.
class Tally {
 public:
  explicit Tally(Endpoint& endpoint) : endpoint_(endpoint) {}

  void* next() { return &counts_.emplace_back(0); }
  void poll() {
    fi_cq_tagged_entry entry;
    fi_cq_err_entry error{};
    const ssize_t result = fi_cq_read(endpoint_.queue(), &entry, 1);
    if (result == -FI_EAVAIL && fi_cq_readerr(endpoint_.queue(), &error, 0) == 1)
      ++failures, entry.op_context = error.op_context;
    if (result != -FI_EAGAIN) CHECK_EQ(++*static_cast<int*>(entry.op_context), 1), ++completed_;
  }
  bool all_done() const { return completed_ == counts_.size(); }

  size_t failures = 0;

 private:
  Endpoint& endpoint_;
  std::deque<int> counts_;
  size_t completed_ = 0;
};

// The victim makes this many calls and is then killed, so each seed stops it at another step:
// before the connection, with a full ring, or somewhere in a large transfer.
void kill_at(uint64_t seed) {
  run(3, [&](Rank& rank) {
    // Fewer buffers make each of these many endpoints quicker to open.
    if (on_verbs()) limit_memlock(4 * kMiB);
    const size_t size = large(2 * kMiB, 256 * kKiB);
    Endpoint endpoint;
    join(rank, endpoint);
    rank.while_waiting = nullptr;
    const Shared shared(rank, endpoint, size, 1);
    if (rank.index == 2) {
      rank.await(0, 1);
      rank.while_waiting = [&] { endpoint.poll(); };
      greet(endpoint, 0);
      return rank.await(0, 2);
    }
    const fi_addr_t peer = 1 - rank.index;
    const Bytes out(size, 1);
    Bytes in[] = {{size, 0}, {size, 0}, {size, 0}, {size, 0}};
    Tally tally(endpoint);
    fid_ep* handle = endpoint.get();
    std::mt19937 random(seed);
    size_t calls_left = random() % (size_t{2} << random() % (on_verbs() ? 13 : 11));
    const auto step = [&](ssize_t result) {
      check(result, "an operation");
      if (rank.index == 1 && calls_left-- == 0) rank.kill(1);
    };
    step(0);
    // On shared memory, two of each and the write go through every copy method.
    for (size_t i = 0; i < large(4, 2); i += 2) {
      step(fi_trecv(handle, in[i].data(), size, nullptr, peer, 1, 0, tally.next()));
      step(fi_tsend(handle, out.data(), size, nullptr, peer, 1, tally.next()));
      step(fi_read(handle, in[i + 1].data(), size, nullptr, peer, shared.at(peer).address,
                   shared.at(peer).key, tally.next()));
    }
    step(fi_write(handle, out.data(), size, nullptr, peer, shared.at(peer).address,
                  shared.at(peer).key, tally.next()));
    for (int i = 0; i < 200 && rank.index == 0; ++i)
      step(fi_tsend(handle, out.data(), 1000, nullptr, peer, 2, tally.next()));
    // Nothing ever matches these two.
    step(fi_trecv(handle, nullptr, 0, nullptr, peer, 3, 0, tally.next()));
    step(fi_tsend(handle, out.data(), size, nullptr, peer, 4, tally.next()));
    for (Patience patience("its own death"); rank.index == 1; patience.spend())
      tally.poll(), step(0);

    rank.while_waiting = [&] { tally.poll(); };
    rank.await_end(1);
    const auto death = Clock::now();
    rank.wait_until("every completion", [&] { return tally.all_done(); });
    if (Clock::now() - death > std::chrono::seconds(on_verbs() ? 10 : 2))
      throw Failure(std::string("too late: ") + endpoint.path(peer).reason +
                    ", restarts: " + std::to_string(endpoint.counter("verbs_handshake_restarts")));
    CHECK_THAT(tally.failures, >=, 2);
    const ssize_t later = fi_tinject(handle, nullptr, 0, peer, 0);
    CHECK(later < 0 && later != -FI_EAGAIN);
    Request request;
    // It may have died before it had said who it is.
    const auto names_peer = [&] {
      return request.error_text.starts_with(peer_name(rank, 1) + ": ") ||
             request.error_text.starts_with("peer 1: ");
    };
    endpoint.send(peer, out.data(), size, 0, request);
    CHECK(endpoint.outcome(request) != 0 && names_peer());
    const fi_msg_tagged unsent{nullptr, nullptr, 0, peer, 5, 0, &request, 0};
    endpoint.start("fi_trecvmsg", request, [&] { return fi_trecvmsg(handle, &unsent, FI_PEEK); });
    CHECK(endpoint.outcome(request) != FI_ENOMSG && names_peer());
    rank.reach(1);
    greet(endpoint, 2);
    rank.reach(2);
  });
}

// Most of the time goes on waiting to notice, so several jobs run side by side.
void kill_at_many(size_t jobs, size_t seeds_each) {
  run_job(jobs, [&](Rank& job) {
    for (size_t i = 0; i < seeds_each; ++i) {
      const uint64_t seed = job.index * seeds_each + i;
      const std::string problem = thrown_by([&] { kill_at(seed); });
      if (!problem.empty()) throw Failure("seed " + std::to_string(seed) + ": " + problem);
    }
  });
}

// One rank makes no call for longer than a connection attempt lasts. Returns the caller's restarts.
uint64_t restarts_with_one_away(size_t away) {
  return job_result(2, [&](Rank& rank) {
    choose_transport(rank.index);
    limit_memlock(4 * kMiB);
    Options options;
    options.wait_object = FI_WAIT_FD;
    Endpoint endpoint(options);
    join(rank, endpoint);
    const auto polling = std::exchange(rank.while_waiting, nullptr);
    rank.barrier();
    const auto attend = [&](int time_ms) {
      fi_cq_tagged_entry entry;
      CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, time_ms), -FI_EAGAIN);
    };
    Request request;
    uint64_t value = rank.index == 0 ? 42 : 0;
    size_t requests = 0;
    nic.on_request = [&](std::span<std::byte>) { ++requests; };
    const auto await_request = [&](size_t number) {
      for (Patience patience("a request"); rank.index == 0 && requests < number;
           patience.check_clock())
        attend(10);
      rank.barrier();
    };
    if (rank.index == 0)
      send_with(endpoint, 1, &value, sizeof value, 0, request, FI_MATCH_COMPLETE);
    await_request(1);
    // The first request only gets a challenge, so the callee would have no acceptance to withdraw.
    if (away == 0) {
      if (rank.index == 1) attend(1000);
      rank.barrier();
      await_request(2);
    }
    rank.index == away ? std::this_thread::sleep_for(milliseconds(8000)) : attend(7500);
    if (rank.index == 1) rank.await(0, 1), endpoint.receive(0, &value, sizeof value, 0, request);
    rank.reach(1);
    endpoint.wait(request);
    CHECK_EQ(value, 42);
    rank.while_waiting = polling;
    rank.barrier();
    return endpoint.counter("verbs_handshake_restarts");
  });
}

}  // namespace

TEST_IN(kShm, a_killed_peer_fails_its_operations_exactly_once) { kill_at_many(4, 2); }
TEST_IN(kLong | kTcp, peers_killed_at_many_moments) { kill_at_many(8, at_scale(5, 25)); }
TEST_IN(kVerbs, verbs_peers_killed_at_many_moments) { kill_at_many(4, at_scale(3, 12)); }

TEST_IN(kAll, a_forked_child_does_not_keep_its_dead_parent_alive) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) {
      rank.while_waiting = nullptr;
      if (fork() == 0) thrown_by([&] { rank.await(0, 2); }), _exit(0);
      rank.await(0, 1);
      rank.kill(1);
    }
    Request request;
    endpoint.receive(1, nullptr, 0, 0, request);
    rank.reach(1);
    CHECK_EQ(endpoint.outcome(request), FI_ECONNRESET);
    rank.reach(2);
  });
}

TEST_IN(kAll | kSleeps, a_stopped_peer_is_not_declared_dead) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    // More than the peer's ring, receive queue or socket holds.
    constexpr size_t kCount = 800;
    Bytes bytes(on_tcp() ? 16 * kKiB : 100, 1);
    if (rank.index == 1) {
      rank.reach(1);
      raise(SIGSTOP);
      for (size_t i = 0; i < kCount; ++i) endpoint.receive_now(0, bytes.data(), bytes.size(), i);
      return;
    }
    rank.await(1, 1);
    const std::string status = "/proc/" + std::to_string(rank.pid_of(1)) + "/stat";
    rank.wait_until("the stop",
                    [&] { return read_file(status).find(") T ") != std::string::npos; });
    std::vector<Request> requests(kCount);
    for (size_t i = 0; i < kCount; ++i)
      endpoint.send(1, bytes.data(), bytes.size(), i, requests[i]);
    poll_for(endpoint, milliseconds(on_verbs() ? 5000 : 2500));
    CHECK(!requests.back().done && endpoint.counter("peers_lost") == 0);
    kill(rank.pid_of(1), SIGCONT);
    for (Request& request : requests) endpoint.wait(request);
  });
}

// Either the caller or the one it calls is away. Which has the higher id is chance, so there are
// two jobs of each kind.
TEST_IN(kVerbs | kSleeps, a_peer_that_computes_during_the_handshake_is_waited_for) {
  const Setting silent = no_async_progress();
  run_job(4, [](Rank& job) {
    // On a slow machine the caller may leave before its request does, which shows nothing.
    for (int tries = 1; restarts_with_one_away(job.index % 2) == 0; ++tries)
      CHECK_THAT(tries, <, 4);
  });
}

TEST_IN(kAll, what_was_sent_before_a_clean_close_arrives) {
  // Without the greeting, the receiver has not made one call before the sender is gone. That
  // needs shared memory, and must also hold where verbs is there to fall back on.
  for (const bool greets : {true, false}) {
    run(2, [&](Rank& rank) {
      if (!greets) unsetenv("FI_KEEL_TRANSPORTS");
      Endpoint endpoint;
      const Name theirs = rank.gather(endpoint.name())[1 - rank.index];
      const fi_addr_t peer = endpoint.insert(theirs);
      if (greets) greet(endpoint, peer);
      uint64_t count = 0;
      if (rank.index == 0) {
        while (count < 100 && fi_tinject(endpoint.get(), &count, sizeof count, peer, count) == 0)
          ++count;
        return rank.reach(count);
      }
      rank.await_end(0);
      CHECK_THAT(rank.step_of(0), >, 30);
      // Sending first finds the peer gone, which must not cost what it left.
      Request request;
      send_with(endpoint, peer, nullptr, 0, 0, request, FI_DELIVERY_COMPLETE);
      CHECK(endpoint.outcome(request) != 0);
      for (uint64_t tag = 0; tag < rank.step_of(0); ++tag) {
        endpoint.receive_now(peer, &count, sizeof count, tag);
        CHECK_EQ(count, tag);
      }
    });
  }
}

TEST_IN(kAll, injects_beyond_the_credit_outlive_their_sender) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    constexpr size_t kCount = 400;
    Bytes bytes(4 * kKiB, 0);
    for (size_t i = 0; i < kCount && rank.index == 0; ++i) {
      fill_pattern(bytes.data(), bytes.size(), i);
      endpoint.inject(1, bytes.data(), bytes.size(), i);
    }
    if (rank.index == 0) return;
    rank.await_end(0);
    for (size_t i = kCount; i-- > 0;) {
      endpoint.receive_now(0, bytes.data(), bytes.size(), i);
      CHECK(bytes.has(i));
    }
    CHECK_EQ(path_counter(endpoint, "eager_bytes"), kCount * bytes.size());
  });
}

// The callee's thread reads the call at once, and so may do that while the caller speaks and hangs
// up.
TEST_IN(kLong, a_first_message_is_never_lost_to_a_quick_close) {
  run(2, [](Rank& rank) {
    pin_to_core(rank.index);
    for (size_t life = 0; life < at_scale(600, 3000); ++life) {
      Endpoint endpoint;
      join(rank, endpoint);
      greet(endpoint, 1 - rank.index);
      rank.while_waiting = nullptr;
    }
  });
}

TEST_IN(kAll, a_restarted_peer_is_a_new_peer) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    fi_addr_t old = FI_ADDR_NOTAVAIL;
    for (int life = 0; life < 2; ++life) {
      std::optional<Endpoint> restarted;
      if (rank.index == 1) restarted.emplace();
      const std::vector<Name> names =
          rank.gather(rank.index == 0 ? endpoint.name() : restarted->name());
      Endpoint& own = rank.index == 0 ? endpoint : *restarted;
      const fi_addr_t peer = own.insert(names[1 - rank.index]);
      greet(own, peer);
      if (rank.index == 0 && life == 1) {
        Request request;
        send_with(endpoint, old, nullptr, 0, 0, request, FI_DELIVERY_COMPLETE);
        CHECK(endpoint.outcome(request) != 0);
      }
      old = peer;
      rank.barrier();
    }
  });
}

TEST_IN(kAll, no_peer_writes_to_the_buffers_of_a_closed_endpoint) {
  for (unsigned delay = 0; delay < large(6, 3); ++delay) {
    run(2, [&](Rank& rank) {
      setenv("FI_KEEL_SINGLE_COPY", "on", 1);
      Endpoint endpoint;
      join(rank, endpoint);
      const Shared shared(rank, endpoint, large(16 * kMiB, 4 * kMiB), 1);
      Bytes in(shared.bytes.size(), 0);
      endpoint.path(1 - rank.index);
      rank.barrier();
      if (rank.index == 1) {
        rank.await(0, 1);
        poll_for(endpoint, milliseconds(30));
        return rank.reach(1);
      }
      // The target of a read is the one that writes, straight into our buffer.
      Request request;
      endpoint.read(1, in.data(), in.size(), shared.at(1), request);
      std::this_thread::sleep_for(std::chrono::microseconds(large(300, 10000) * delay));
      endpoint.close();
      // The end first, where a write that is still under way has yet to come.
      for (size_t end = in.size(); end != 0; end -= 64 * kKiB)
        std::memset(&in[end - 64 * kKiB], 7, 64 * kKiB);
      rank.while_waiting = nullptr;
      rank.reach(1);
      rank.await(1, 1);
      CHECK(in[0] == std::byte{7} && std::memcmp(in.data(), in.data() + 1, in.size() - 1) == 0);
    });
  }
}

TEST_IN(kShm, a_killed_job_leaves_nothing_once_the_next_has_run) {
  const TemporaryDirectory directory;
  run(2, [&](Rank& rank) {
    setenv("FI_KEEL_SHM_DIR", directory.path.c_str(), 1);
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    // Its shared memory has no name, so it goes with the last process that maps it.
    CHECK_HAS(read_file("/proc/self/maps"), "/memfd:keel-ring (deleted)");
    rank.barrier();
    rank.kill(rank.index);
  });
  CHECK_EQ(count_entries(directory.path), 2);
  run(1, [&](Rank&) {
    setenv("FI_KEEL_SHM_DIR", directory.path.c_str(), 1);
    const Endpoint endpoint;
    CHECK_EQ(count_entries(directory.path), 1);
  });
  CHECK_EQ(count_entries(directory.path), 0);
}

TEST_IN(kAll, connecting_from_both_sides_200_times_gives_one_ordered_stream) {
  run(2, [](Rank& rank) {
    if (on_verbs()) limit_memlock(4 * kMiB);
    const Endpoint base;
    for (uint64_t round = 1; round <= large(200, at_scale(50, 200)); ++round) {
      Endpoint endpoint(base, {});
      const fi_addr_t peer = endpoint.insert(rank.gather(endpoint.name())[1 - rank.index]);
      const uint64_t values[] = {0, 1, 2, 3};
      Request requests[4];
      for (const uint64_t& value : values)
        endpoint.send(peer, &value, sizeof value, 0, requests[value]);
      for (const uint64_t expected : values) {
        uint64_t value = 9;
        endpoint.receive_now(peer, &value, sizeof value);
        CHECK_EQ(value, expected);
      }
      for (Request& request : requests) endpoint.wait(request);
      CHECK_EQ(endpoint.counter("peers_connected"), round);
    }
  });
}

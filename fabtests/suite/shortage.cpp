// A lack of memory or descriptors at first contact: waited out if it passes, named if it lasts.
#include <sched.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <optional>

#include "fabtests/suite/suite.h"

using namespace keel::test;
using std::chrono::milliseconds;

namespace {

// Each rank sends before it receives, and one of them is short meanwhile.
void first_contact(int resource, size_t spare, size_t short_rank, bool must_strike) {
  run_pair([&](Rank& rank, Endpoint& endpoint) {
    const fi_addr_t peer = 1 - rank.index;
    const uint64_t out = 40 + rank.index;
    uint64_t in = 0;
    Request sent;
    bool is_started = false;
    const auto polling = std::exchange(rank.while_waiting, nullptr);
    // Before any call, which the thread could otherwise answer.
    std::optional<Shortage> shortage;
    if (rank.index == short_rank) shortage.emplace(resource, spare);
    rank.barrier();
    const auto try_to_send = [&] {
      is_started =
          is_started || fi_tsend(endpoint.get(), &out, sizeof out, nullptr, peer, 0, &sent) == 0;
      endpoint.poll();
    };
    // Rank 0 calls first.
    if (rank.index == 1) rank.await(0, 1);
    const auto end = Clock::now() + milliseconds(large(40, 700));
    do {
      try_to_send();
      rank.reach(1);
    } while (Clock::now() < end);
    shortage.reset();
    rank.while_waiting = polling;
    rank.wait_until("the send to be accepted", [&] { return try_to_send(), is_started; });
    endpoint.wait(sent);
    endpoint.receive_now(peer, &in, sizeof in);
    CHECK_EQ(in, 40 + peer);
    exercise(endpoint, peer, 100 * kKiB);
    CHECK_EQ(endpoint.counter("peers_lost"), 0);
    if (must_strike && rank.index == short_rank && !(on_verbs() && short_rank == 1))
      CHECK_THAT(endpoint.counter("shortage_retries"), >, 0);
    rank.barrier();
  });
}

// Each amount that is spare stops the handshake at another step.
void at_every_step(int resource, std::initializer_list<size_t> spares) {
  for (const size_t short_rank : {0, 1})
    for (const size_t spare : spares) first_contact(resource, spare, short_rank, spare == 0);
}

// Fills this user's allowance of descriptors in flight, until the returned socket is closed.
std::array<int, 2> hold_descriptors_in_flight() {
  std::array<int, 2> ends{};
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()) == 0);
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(16 * sizeof(int))] = {};
  const msghdr message{nullptr, 0, &part, 1, control, sizeof control, 0};
  *CMSG_FIRSTHDR(&message) = {sizeof control, SOL_SOCKET, SCM_RIGHTS};
  while (sendmsg(ends[0], &message, 0) == 1) {
  }
  CHECK_EQ(errno, ETOOMANYREFS);
  return ends;
}

void limit_descriptors_as_user(rlim_t count, unsigned uid) {
  const rlimit limit{count, count};
  CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  become_user(uid);
}

unsigned long id_in(const Endpoint& endpoint, const Name& name) {
  unsigned long id = 0;
  CHECK_EQ(std::sscanf(text_of(endpoint, name).c_str(), "fi_keel://%*u/%*x/%*x/%lx", &id), 1);
  return id;
}

// What keel-info leaves behind when it gives up.
void leave_inspection_unanswered(const Endpoint& endpoint) {
  char name[64];
  std::snprintf(name, sizeof name, "keel-inspect-%d-%016lx", getpid(),
                id_in(endpoint, endpoint.name()));
  close(abstract_socket(name, SOCK_STREAM, connect));
}

size_t sockets_named_like(const Endpoint& endpoint, const Name& name) {
  char text[32];
  std::snprintf(text, sizeof text, "@keel-%016lx", id_in(endpoint, name));
  return times_in(read_file("/proc/net/unix"), text);
}

}  // namespace

TEST_IN(kLong | kVerbs | kTcp, a_passing_lack_of_descriptors_loses_nothing) {
  on_verbs() ? at_every_step(RLIMIT_NOFILE, {0}) : at_every_step(RLIMIT_NOFILE, {0, 1, 2, 3, 4});
}

// Sanitizers cannot run under this limit.
TEST_IN(kLong | kVerbs | kTcp, a_passing_lack_of_address_space_loses_nothing) {
  on_verbs()
      ? at_every_step(RLIMIT_AS, {0, 512 * kKiB})
      : at_every_step(RLIMIT_AS, {0, 64 * kKiB, 128 * kKiB, 192 * kKiB, 2200 * kKiB, 2300 * kKiB});
}

TEST_IN(kLong | kSleeps, a_message_outlives_its_sender_while_its_receiver_is_short) {
  const Setting silent = no_async_progress();
  for (const bool has_called_too : {false, true}) {
    run(2, [&](Rank& rank) {
      Endpoint endpoint;
      join(rank, endpoint);
      rank.while_waiting = nullptr;
      rank.barrier();
      uint64_t value = 42;
      if (rank.index == 0) {
        rank.await(1, 1);
        CHECK_EQ(fi_tinject(endpoint.get(), &value, sizeof value, 1, 0), 0);
        rank.kill(0);
      }
      if (has_called_too) CHECK_EQ(fi_tinject(endpoint.get(), &value, sizeof value, 0, 0), 0);
      rank.reach(1);
      rank.await_end(0);
      Request request;
      endpoint.receive(0, &(value = 0), sizeof value, 0, request);
      {
        // Enough to find that the peer is dead, and too few to take its hello.
        const Shortage shortage(RLIMIT_NOFILE, 2);
        poll_for(endpoint, milliseconds(1000));
        // A process that was not scheduled in that second has yet to meet the shortage.
        doze_until(endpoint,
                   [&] { return request.done || endpoint.counter("shortage_retries") > 0; });
      }
      CHECK(!request.done && endpoint.counter("shortage_retries") > 0);
      endpoint.wait(request);
      CHECK_EQ(value, 42);
    });
  }
}

TEST_IN(kLong, a_wake_up_that_lacked_a_descriptor_is_made_up_for) {
  const Setting silent = no_async_progress();
  Options options;
  options.wait_object = FI_WAIT_FD;
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    const Name sleeper = rank.gather(endpoint.name())[1];
    fid* queue = &endpoint.queue()->fid;
    if (rank.index == 1) {
      poll_for(endpoint, milliseconds(20));
      rank.wait_until("fi_trywait", [&] { return fi_trywait(endpoint.fabric(), &queue, 1) == 0; });
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.reach(1);
      rank.await(0, 1);
      rank.while_waiting = polling;
      return endpoint.receive_now(0, nullptr, 0);
    }
    rank.await(1, 1);
    // A wake-up is a connection, which /proc/net/unix lists under the name of the sleeper's
    // listener.
    const size_t before = sockets_named_like(endpoint, sleeper);
    {
      const Shortage shortage(RLIMIT_NOFILE, 0);
      endpoint.inject(1, nullptr, 0, 0);
    }
    CHECK_EQ(sockets_named_like(endpoint, sleeper), before);
    rank.wait_until("the wake-up", [&] { return sockets_named_like(endpoint, sleeper) > before; });
    rank.reach(1);
  });
}

// Rank 0 cannot call, rank 1 cannot answer, and rank 2 is the peer of both.
TEST_IN(kLong | kTcp | kSleeps,
        a_lack_of_descriptors_that_lasts_is_named_and_the_pair_works_afterwards) {
  run(3, {}, [](Rank& rank, Endpoint& endpoint) {
    uint64_t value = 42;
    if (rank.index == 2) {
      for (const size_t other : {0, 1}) rank.await(other, 1);
      endpoint.inject(1, &value, sizeof value, 0);
      return greet(endpoint, 0);
    }
    Request request;
    {
      const Shortage shortage(RLIMIT_NOFILE, 0);
      rank.reach(1);
      rank.index == 0 ? endpoint.send(2, &value, sizeof value, 0, request)
                      : endpoint.receive(FI_ADDR_UNSPEC, &value, sizeof value, 0, request);
      CHECK_EQ(endpoint.outcome(request), FI_EMFILE);
    }
    CHECK_HAS(request.error_text, "short of file descriptors (ulimit -n) for 10 s");
    rank.index == 0 ? greet(endpoint, 2) : endpoint.receive_now(2, &(value = 0), sizeof value);
    CHECK(value == 42 && endpoint.counter("peers_lost") == 0);
  });
}

// The two cases run side by side, each as its own user in its own network namespace.
TEST_IN(kContainers | kSleeps,
        descriptors_in_flight_are_waited_for_if_a_computing_peer_holds_them) {
  const Setting silent = no_async_progress();
  CHECK_EQ(geteuid(), 0);
  run(2, [](Rank& rank) {
    const bool is_held_by_peer = rank.index == 0;
    CHECK(unshare(CLONE_NEWNET) == 0);
    limit_descriptors_as_user(64, some_user() + kUsers - 2 + static_cast<unsigned>(rank.index));
    Endpoint endpoint;
    Endpoint attentive(endpoint, {});
    Endpoint computing(endpoint, {});
    if (is_held_by_peer) endpoint.inject(endpoint.insert(computing.name()), nullptr, 0, 0);
    leave_inspection_unanswered(computing);
    const std::array<int, 2> holder = hold_descriptors_in_flight();
    const fi_addr_t peer = endpoint.insert(attentive.name());
    Request request;
    endpoint.send(peer, nullptr, 0, 0, request);
    rank.while_waiting = [&] { endpoint.poll(), attentive.poll(), usleep(100); };
    const auto end = Clock::now() + std::chrono::seconds(13);
    rank.wait_until("the error",
                    [&] { return request.done || (is_held_by_peer && Clock::now() > end); });
    CHECK(request.done != is_held_by_peer && endpoint.counter("shortage_retries") > 0);
    if (!is_held_by_peer) {
      CHECK_HAS(request.error_text, "short of file descriptors in flight");
      endpoint.send(peer, nullptr, 0, 0, request);
    }
    close(holder[1]);
    rank.wait_until("the message", [&] { return endpoint.counter("messages_received") == 1; });
    endpoint.wait(request);
  });
}

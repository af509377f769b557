// What is particular to TCP on one host: its port is open to anyone, and it must cost others
// nothing.
#include <arpa/inet.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// A program that has found the port, and is not keel.
class Stranger {
 public:
  explicit Stranger(uint16_t port) : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const sockaddr_in to{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    CHECK(connect(socket_, reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0);
  }
  Stranger(const Stranger&) = delete;
  Stranger& operator=(const Stranger&) = delete;
  ~Stranger() { close(socket_); }

  void say(std::string_view bytes) const {
    send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  bool is_dropped() const {
    char bytes[256];
    const ssize_t size = recv(socket_, bytes, sizeof bytes, MSG_DONTWAIT);
    return size == 0 || (size < 0 && errno != EAGAIN);
  }

 private:
  const int socket_;
};

// Rank 1 asks for the bytes of a large message, and neither side has moved any when this returns.
void begin_transfer(Rank& rank, Endpoint& endpoint, Bytes& bytes, Request& request) {
  greet(endpoint, 1 - rank.index);
  rank.barrier();
  rank.while_waiting = nullptr;
  rank.barrier();
  if (rank.index == 0) {
    endpoint.send(1, bytes.data(), bytes.size(), 0, request);
  } else {
    probe(endpoint, 0, 0, request);
    endpoint.receive(0, bytes.data(), bytes.size(), 0, request);
    CHECK_EQ(direct_bytes(endpoint), bytes.size());
  }
  rank.barrier();
}

}  // namespace

TEST_IN(kTcp, a_large_message_is_spliced_or_else_copied) {
  for (const long denied : {-1L, long{SYS_vmsplice}, long{SYS_splice}, long{SYS_pipe2}}) {
    run_pair([&](Rank& rank, Endpoint& endpoint) {
      constexpr size_t kSize = 9 * kMiB + 1;
      if (denied >= 0) deny_calls({denied}, denied == SYS_splice ? EACCES : EPERM);
      for (uint64_t round = 0; round < 2; ++round) {
        Bytes bytes(kSize, round + rank.index);
        rank.index == 0 ? endpoint.send_now(1, bytes.data(), kSize)
                        : endpoint.receive_now(0, bytes.data(), kSize);
        CHECK(bytes.has(round));
      }
      CHECK_EQ(endpoint.counter("tcp_spliced_bytes"),
               rank.index == 0 && denied < 0 ? 2 * kSize : 0);
    });
  }
}

TEST_IN(kTcp, a_stalled_splice_holds_up_no_other_peer) {
  const Setting silent = no_async_progress();
  run(3, {}, [](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(32 * kMiB, rank.index);
    Request stalled;
    if (rank.index == 0) {
      endpoint.send(1, bytes.data(), bytes.size(), 0, stalled);
      rank.wait_until("the splice", [&] { return endpoint.counter("tcp_spliced_bytes") != 0; });
      endpoint.send_now(2, bytes.data(), bytes.size());
      CHECK(!stalled.done);
      rank.reach(1);
    } else if (rank.index == 1) {
      probe(endpoint, 0, 0, stalled);
      endpoint.receive(0, bytes.data(), bytes.size(), 0, stalled);
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.await(0, 1);
      rank.while_waiting = polling;
    }
    rank.index == 2 ? endpoint.receive_now(0, bytes.data(), bytes.size()) : endpoint.wait(stalled);
    CHECK(bytes.has(0));
  });
}

// The receiver's socket then holds the sender's own pages, with other bytes in them.
TEST_IN(kTcp, a_buffer_that_is_taken_back_from_a_splice_is_not_received) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    Bytes bytes(kMiB, rank.index);
    Request request;
    begin_transfer(rank, endpoint, bytes, request);
    if (rank.index == 0) {
      for (Patience patience("the splice"); endpoint.counter("tcp_spliced_bytes") != kMiB;
           patience.spend())
        endpoint.poll();
      fill_pattern(bytes.data(), kMiB, 2);
      rank.kill(0);
    }
    rank.await_end(0);
    CHECK_EQ(endpoint.outcome(request), FI_ECONNRESET);
    CHECK_THAT(endpoint.counter("tcp_received_bytes"), >, kMiB);
  });
}

TEST_IN(kTcp, a_message_in_pieces_is_eager_up_to_512_kib_unless_a_limit_is_set) {
  for (const auto& [limit, size, is_eager] : {std::tuple{"auto", 512 * kKiB, true},
                                              {"auto", 512 * kKiB + 1, false},
                                              {"128k", 128 * kKiB + 1, false}}) {
    const Setting setting("FI_KEEL_EAGER_LIMIT", limit);
    run_pair([size = size, is_eager = is_eager](Rank& rank, Endpoint& endpoint) {
      Bytes bytes(size, rank.index);
      if (rank.index == 1) {
        endpoint.receive_now(0, bytes.data(), size);
        return CHECK(bytes.has(0));
      }
      const iovec parts[] = {{bytes.data(), 64}, {bytes.data() + 64, size - 64}};
      Request request;
      endpoint.start("fi_tsendv", request,
                     [&] { return fi_tsendv(endpoint.get(), parts, nullptr, 2, 1, 0, &request); });
      endpoint.wait(request);
      CHECK_EQ(endpoint.counter("tcp_eager_bytes"), is_eager ? size : 0);
    });
  }
}

// If a spliced buffer were reused early, the target of a write could not be told.
TEST_IN(kTcp, an_rma_write_is_not_spliced) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    exercise(endpoint, 1 - rank.index, 2 * kMiB);
    // Of a message, a read and a write each way, the message alone.
    CHECK_EQ(direct_bytes(endpoint), 6 * kMiB);
    CHECK_EQ(endpoint.counter("tcp_spliced_bytes"), 2 * kMiB);
  });
}

TEST_IN(kTcp, a_splice_to_a_dead_peer_raises_no_signal) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    std::signal(SIGPIPE, SIG_DFL);
    Endpoint endpoint;
    join(rank, endpoint);
    Bytes bytes(8 * kMiB, rank.index);
    Request request;
    begin_transfer(rank, endpoint, bytes, request);
    if (rank.index == 1) rank.kill(1);
    rank.await_end(1);
    CHECK_EQ(endpoint.outcome(request), FI_ECONNRESET);
  });
}

TEST_IN(kTcp, strangers_cost_little_and_disturb_no_job) {
  constexpr size_t kStrangers = 600;
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const uint16_t port = rank.gather(port_of(endpoint))[0];
    const size_t descriptors = count_entries("/proc/self/fd");
    std::vector<std::unique_ptr<Stranger>> strangers;
    rank.barrier();
    if (rank.index == 1) {
      std::mt19937 random(1);
      std::string noise(4000, 0);
      for (char& byte : noise) byte = static_cast<char>(random());
      const std::string start = "kl\3";
      const std::string refused[] = {"GET / HTTP/1.1\r\n\r\n", noise, "kl\1",
                                     start + std::string(200, 0), start + noise};
      for (const std::string& bytes : refused) {
        const Stranger stranger(port);
        stranger.say(bytes);
        rank.wait_until("the hang-up", [&] { return stranger.is_dropped(); });
      }
      // These stay: some are silent, which the kernel keeps, and the others stop within a hello.
      for (size_t i = 0; i < kStrangers; ++i)
        strangers.emplace_back(std::make_unique<Stranger>(port))->say(start.substr(0, i % 4));
      rank.wait_until("the oldest to be dropped", [&] { return strangers[1]->is_dropped(); });
    }
    rank.barrier();
    // The first contact comes only now, behind them all.
    exercise(endpoint, 1 - rank.index, kMiB);
    if (rank.index == 0) {
      rank.wait_until("the refusals", [&] {
        return endpoint.counter("tcp_refused_calls") >= kStrangers * 3 / 4 - 32;
      });
      // The link and 32 strangers stay. Connections for nudges go once they are idle.
      rank.wait_until("the other descriptors to close",
                      [&] { return count_entries("/proc/self/fd") <= descriptors + 33; });
      CHECK(endpoint.counter("peers_connected") == 1 && endpoint.counter("peers_lost") == 0);
    }
    rank.barrier();
  });
}

TEST_IN(kTcp, a_stranger_is_not_a_peer_that_waits_for_a_descriptor) {
  run(1, [](Rank&) {
    Endpoint endpoint;
    const Stranger strangers[] = {Stranger(port_of(endpoint)), Stranger(port_of(endpoint))};
    const Shortage shortage(RLIMIT_NOFILE, 0);
    strangers[0].say("k");
    strangers[1].say("?");
    for (Patience patience("the hang-up"); !strangers[1].is_dropped(); patience.spend()) {
      endpoint.poll();
      CHECK_EQ(endpoint.counter("shortage_retries"), 0);
    }
  });
}

TEST_IN(kTcp, a_silent_crowd_pushes_no_caller_out) {
  const Setting silent = no_async_progress();
  run(1, [](Rank&) {
    Endpoint endpoint;
    std::vector<std::unique_ptr<Stranger>> crowd(100);
    for (auto& caller : crowd) caller = std::make_unique<Stranger>(port_of(endpoint));
    poll_for(endpoint, std::chrono::milliseconds(50));
    CHECK(!crowd[0]->is_dropped() && endpoint.counter("tcp_refused_calls") == 0);
  });
}

TEST_IN(kTcp, a_send_with_fi_more_leaves_without_another_call) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    Bytes bytes(8, rank.index);
    if (rank.index == 0) {
      Request request;
      send_with(endpoint, 1, bytes.data(), bytes.size(), 0, request, FI_MORE);
      rank.kill(0);
    }
    endpoint.receive_now(0, bytes.data(), bytes.size());
    CHECK(bytes.has(0));
  });
}

TEST_IN(kTcp, ranks_that_share_memory_never_poll_for_tcp) {
  run(2, [](Rank& rank) {
    unsetenv("FI_KEEL_TRANSPORTS");
    Endpoint endpoint;
    join(rank, endpoint);
    const Stranger stranger(port_of(endpoint));
    stranger.say("k");
    exercise(endpoint, 1 - rank.index, kMiB);
    poll_for(endpoint, std::chrono::milliseconds(50));
    CHECK_THAT(endpoint.counter("shm_eager_bytes"), >, 0);
    CHECK_EQ(endpoint.counter("tcp_polls"), 0);
    rank.barrier();
  });
}

TEST_IN(kTcp, ports_that_are_denied_are_named_with_their_setting) {
  run(1, [](Rank&) {
    setenv("FI_KEEL_PORT_RANGE", "1-2", 1);
    deny_calls({SYS_bind}, EACCES);
    const CapturedErrors said;
    CHECK_HAS(thrown_by([] { const Endpoint endpoint; }), "Permission denied");
    CHECK_HAS(said.text(), "FI_KEEL_TRANSPORTS=\"tcp\"");
    CHECK_HAS(said.text(), "FI_KEEL_PORT_RANGE=\"1-2\"");
  });
}

TEST_IN(kTcp, a_setting_that_keeps_many_peers_away_gets_one_line) {
  run(1, [](Rank&) {
    Endpoint endpoint;
    const CapturedErrors said;
    Name names[3];
    for (Name& name : names) name = Endpoint(endpoint, {}).name();
    for (const Name& name : names)
      expect_failure(endpoint, endpoint.insert(name), FI_ECONNREFUSED,
                     "FI_KEEL_TRANSPORTS excludes shm");
    CHECK_EQ(std::ranges::count(said.text(), '\n'), 1);
    CHECK_HAS(said.text(), "FI_KEEL_TRANSPORTS=\"tcp\"");
  });
}

// The kernel writes straight into the region, so closing it waits for that to end.
TEST_IN(kTcp, nothing_is_written_to_a_region_once_it_has_closed) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Shared shared(rank, endpoint, 64 * kMiB, 1);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 0) {
      const Bytes bytes(shared.bytes.size(), 2);
      Request request;
      endpoint.write(1, bytes.data(), bytes.size(), shared.at(1), request);
      endpoint.wait(request);
    } else {
      rank.wait_until("the write to begin",
                      [&] { return endpoint.counter("tcp_received_bytes") > kMiB; });
      CHECK_THAT(endpoint.counter("tcp_received_bytes"), <, shared.bytes.size());
      shared.region.reset();
      CHECK(shared.bytes.has(2) && direct_bytes(endpoint) == shared.bytes.size());
      fill_pattern(shared.bytes.data(), shared.bytes.size(), 3);
    }
    greet(endpoint, 1 - rank.index);
    CHECK(shared.bytes.has(rank.index == 0 ? 1 : 3));
  });
}

TEST_IN(kTcp, a_region_that_closes_under_a_scattered_write_fails_it) {
  // The thread could finish the write before the region is closed.
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Shared shared(rank, endpoint, 64 * kMiB, 1);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 0) {
      Bytes bytes(shared.bytes.size(), 2);
      const size_t half = bytes.size() / 2;
      const iovec pieces[] = {{&bytes[half], half}, {bytes.data(), half}};
      Request request;
      endpoint.start("fi_writev", request, [&] {
        return fi_writev(endpoint.get(), pieces, nullptr, 2, 1, shared.at(1).address,
                         shared.at(1).key, &request);
      });
      CHECK_EQ(endpoint.outcome(request), FI_EKEYREJECTED);
      CHECK_HAS(request.error_text, "closed the region");
    } else {
      rank.wait_until("the write to begin",
                      [&] { return endpoint.counter("tcp_pipelined_bytes") != 0; });
      shared.region.reset();
      fill_pattern(shared.bytes.data(), shared.bytes.size(), 3);
    }
    greet(endpoint, 1 - rank.index);
    CHECK(shared.bytes.has(rank.index == 0 ? 1 : 3));
  });
}

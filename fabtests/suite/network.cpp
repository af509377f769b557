// Networks that lose packets, delay them, and go down.
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// With the second size, the last packet has only a part of a word.
constexpr size_t kCutSizes[] = {64 * kKiB, 64 * kKiB + 4};

// Rank 1's interface has no room for the last packet of a read's response, which has opcode 15, so
// its device sends a NAK instead. Returns whether the reader's kernel understood that.
bool read_through_congestion(Rank& rank, const std::function<void()>& start,
                             const std::function<bool()>& has_ended) {
  const uint64_t before = device_counter("rcvd_rnr_err");
  const auto understood = [&] { return device_counter("rcvd_rnr_err") != before; };
  with_network(
      "tc qdisc add dev veth1 clsact && tc filter add dev veth1 egress protocol ip u32 "
      "match ip dport 4791 0xffff match u8 15 0xff at 28 action drop",
      "tc qdisc del dev veth1 clsact", [&] {
        start();
        rank.wait_until("the refusal", [&] { return has_ended() || understood(); });
      });
  return understood();
}

}  // namespace

TEST_IN(kDisposable, packet_loss_loses_nothing) {
  with_network("for link in veth0 veth1; do tc qdisc add dev $link root netem loss 5%; done",
               "tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]' && tc qdisc del dev veth0 "
               "root && tc qdisc del dev veth1 root",
               [] {
                 run_pair([](Rank& rank, Endpoint& endpoint) {
                   for (int round = 0; round < 2; ++round)
                     exercise(endpoint, 1 - rank.index, 64 * kKiB);
                   CHECK_THAT(direct_bytes(endpoint), >, 0);
                 });
               });
}

// The target's interface drops acknowledgements, which have opcode 17.
TEST_IN(kDisposable, a_put_whose_acknowledgement_is_lost_does_not_land_twice) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Shared shared(rank, endpoint, 8, 0);
    const Bytes bytes(8, 1);
    Request request;
    const auto put = [&](const Bytes& what) {
      endpoint.write(1, what.data(), 8, shared.at(1), request);
    };
    const Bytes first(8, 2);
    if (rank.index == 0) put(first), endpoint.wait(request);
    rank.barrier();
    if (rank.index == 0) {
      with_network(
          "tc qdisc add dev veth1 clsact && tc filter add dev veth1 egress protocol ip u32 "
          "match ip dport 4791 0xffff match u8 17 0xff at 28 action drop",
          "tc qdisc del dev veth1 clsact", [&] {
            put(bytes);
            endpoint.wait(request);
          });
      // The target has said on the next link that the put had landed.
      CHECK(endpoint.counter("verbs_rma_requests") == 2 && endpoint.counter("rma_operations") == 2);
      CHECK_THAT(endpoint.counter("peers_connected"), >=, 2);
    } else {
      rank.wait_until("the put", [&] { return shared.bytes.has(1); });
      fill_pattern(shared.bytes.data(), 8, 3);
    }
    rank.barrier();
    CHECK(rank.index == 0 || shared.bytes.has(3));
  });
}

// A delay above the acknowledgement timeout makes the device send every request twice.
TEST_IN(kDisposable, retransmission_does_not_break_a_large_message) {
  const uint64_t before = device_counter("completer_retry_err");
  with_network("tc qdisc add dev veth0 root netem delay 1200ms", "tc qdisc del dev veth0 root", [] {
    run(2, serving(), [](Rank& rank, Endpoint& endpoint) {
      const fi_addr_t peer = 1 - rank.index;
      greet(endpoint, peer);
      // The small one is still unacknowledged when the large one's window is bound.
      const Bytes out[] = {{8, 1}, {64 * kKiB, 2}};
      Request sends[2];
      for (size_t i = 0; i < 2; ++i) endpoint.send(peer, out[i].data(), out[i].size(), 0, sends[i]);
      for (size_t i = 0; i < 2; ++i) {
        Bytes in(out[i].size(), 0);
        endpoint.receive_now(peer, in.data(), in.size());
        CHECK(in.has(i + 1));
      }
      for (Request& request : sends) endpoint.wait(request);
      CHECK_EQ(endpoint.counter("verbs_window_binds"), 1);
    });
  });
  CHECK_THAT(device_counter("completer_retry_err"), >, before);
}

// A read request is held up, so the device repeats it. The first then comes after the FIN has shut
// the window, and soft RoCE stops the sender's queue pair.
TEST_IN(kDisposable, a_read_request_that_outlives_its_window_costs_only_the_link) {
  with_network("tc qdisc add dev veth0 root netem", "tc qdisc del dev veth0 root", [] {
    run(2, serving(), [](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      Bytes bytes(64 * kKiB, rank.index);
      Request request;
      if (rank.index == 1) {
        endpoint.send_now(0, bytes.data(), bytes.size());
        endpoint.receive_now(0, bytes.data(), 8);
        return rank.barrier();
      }
      probe(endpoint, 1, 0, request);
      shell("tc qdisc change dev veth0 root netem delay 1s");
      endpoint.receive(1, bytes.data(), bytes.size(), 0, request);
      shell("tc qdisc change dev veth0 root netem delay 0s");
      endpoint.wait(request);
      CHECK(bytes.has(1));
      CHECK_EQ(endpoint.counter("verbs_rdma_read_bytes"), bytes.size());

      shell("timeout 20 sh -c 'until tc -s qdisc show dev veth0 | grep -q backlog.0b; do :; done'");
      send_with(endpoint, 1, bytes.data(), 8, 0, request, FI_DELIVERY_COMPLETE);
      endpoint.wait(request);
      CHECK_EQ(endpoint.counter("outages_survived"), 1);
      rank.barrier();
    });
  });
}

TEST_IN(kDisposable, large_reads_do_not_overflow_the_hosts_queue) {
  const uint64_t before = device_counter("send_err");
  run_pair([](Rank& rank, Endpoint& endpoint) {
    exercise(endpoint, 1 - rank.index, 6 * kMiB);
    CHECK_THAT(endpoint.counter("verbs_rdma_read_bytes"), >=, 2 * 6 * kMiB);
  });
  CHECK_EQ(device_counter("send_err"), before);
}

TEST_IN(kDisposable, a_get_that_the_device_cuts_short_is_made_again) {
  for (const size_t size : kCutSizes) {
    run_pair([&](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      const Shared shared(rank, endpoint, size, 1);
      if (rank.index == 1) return rank.barrier();
      Bytes in(size, 0);
      Request request;
      const auto start = [&] { endpoint.read(1, in.data(), size, shared.at(1), request); };
      const auto redone = [&] { return endpoint.counter("verbs_rma_redone"); };
      const bool understood =
          read_through_congestion(rank, start, [&] { return request.done || redone() != 0; });
      endpoint.wait(request);
      CHECK(in.has(1));
      CHECK_EQ(redone(), understood ? 0 : 1);
      // The stopped queue pair is replaced.
      rank.wait_until("a get that the device serves", [&] {
        const uint64_t redone_before = redone();
        const uint64_t requests = endpoint.counter("verbs_rma_requests");
        start();
        endpoint.wait(request);
        return endpoint.counter("verbs_rma_requests") > requests && redone() == redone_before;
      });
      rank.barrier();
    });
  }
}

TEST_IN(kDisposable, a_message_that_the_device_cuts_short_is_sent_again) {
  for (const size_t size : kCutSizes) {
    run_pair([&](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      Bytes bytes(size, rank.index);
      Request request;
      if (rank.index == 1) {
        return endpoint.send_now(0, bytes.data(), size);
      }
      probe(endpoint, 1, 0, request);
      const bool understood = read_through_congestion(
          rank, [&] { endpoint.receive(1, bytes.data(), size, 0, request); },
          [&] { return request.done; });
      endpoint.wait(request);
      CHECK(bytes.has(1));
      CHECK_EQ(endpoint.counter("verbs_pipelined_bytes"), understood ? 0 : size);
    });
  }
}

// Benchmarks do this. What a reader has left in its buffer then travels as payload.
TEST_IN(kDisposable, a_buffer_that_is_sent_and_received_at_once_is_not_taken_for_cut_short) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kRounds = 20;
    Bytes bytes(256 * kKiB, 1);
    for (size_t round = 0; round < kRounds; ++round) {
      Request sent;
      Request received;
      endpoint.send(1 - rank.index, bytes.data(), bytes.size(), 0, sent);
      probe(endpoint, 1 - rank.index, 0, received);
      rank.barrier();
      endpoint.receive(1 - rank.index, bytes.data(), bytes.size(), 0, received);
      endpoint.wait(received);
      endpoint.wait(sent);
    }
    CHECK_EQ(endpoint.counter("verbs_rdma_read_bytes"), kRounds * bytes.size());
  });
}

// Without a key from the device, the target reads the bytes itself.
TEST_IN(kDisposable, a_put_that_the_device_cuts_short_is_counted_once_and_whole) {
  Options options = with_mr_mode(0);
  options.caps |= FI_RMA_EVENT;
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    const auto writes = open_counter(endpoint);
    const Shared shared(rank, endpoint, 64 * kKiB, rank.index);
    check(fi_mr_bind(shared.region.get(), &writes->fid, FI_REMOTE_WRITE), "fi_mr_bind");
    greet(endpoint, 1 - rank.index);
    bool understood = false;
    if (rank.index == 1) {
      Request request;
      understood = read_through_congestion(
          rank, [&] { endpoint.write(0, shared.bytes.data(), 64 * kKiB, shared.at(0), request); },
          [&] { return request.done; });
      endpoint.wait(request);
    }
    understood = rank.gather(understood ? 1 : 0)[1] != 0;
    if (rank.index == 1) return;
    CHECK_EQ(endpoint.counter("verbs_rdma_read_bytes"), 64 * kKiB);
    CHECK_EQ(endpoint.counter("verbs_pipelined_bytes"), understood ? 0 : 64 * kKiB);
    CHECK(fi_cntr_read(writes.get()) == 1 && shared.bytes.has(1));
  });
}

// Both devices are active, but nothing passes between them. TCP takes the loopback interface.
TEST_IN(kDisposable, peers_that_verbs_cannot_reach_use_tcp_and_say_so) {
  with_network("for link in veth0 veth1; do tc qdisc add dev $link root netem loss 100%; done",
               "tc qdisc del dev veth0 root && tc qdisc del dev veth1 root", [] {
                 run(2, [](Rank& rank) {
                   setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1);
                   setenv("FI_KEEL_CONNECT_TIMEOUT", "1 s", 1);
                   const CapturedErrors errors;
                   Endpoint endpoint;
                   join(rank, endpoint);
                   exercise(endpoint, 1 - rank.index, 64 * kKiB);
                   CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_TCP);
                   await_line(endpoint, errors, "falling back from verbs to TCP");
                   rank.barrier();
                 });
               });
}

// Soft RoCE makes no new connection after this, for any provider, so the test has devices of its
// own.
TEST_IN(kDisposable, a_link_that_stays_down_gives_errors_after_the_timeout) {
  const Setting timeout("FI_KEEL_PEER_TIMEOUT", "1 s");
  with_second_ports([] {
    const Setting ports("KEEL_TEST_IFACES", "rxe2 rxe3");
    run_pair([](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      rank.barrier();
      if (rank.index == 0) shell("ip link set spare1 down");
      rank.barrier();
      // One side sends, and the other only waits for it.
      Bytes bytes(kMiB, 1);
      Request request;
      rank.index == 0 ? endpoint.send(1, bytes.data(), kMiB, 0, request)
                      : endpoint.receive(0, bytes.data(), kMiB, 0, request);
      CHECK_EQ(endpoint.outcome(request), FI_EHOSTUNREACH);
      CHECK_HAS(request.error_text, "silent for 1 s (FI_KEEL_PEER_TIMEOUT)");
      CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_FAILED);
    });
  });
}

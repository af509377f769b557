// fi_cancel: an operation that ends as cancelled has had no effect. A server gets its buffer back
// whatever the peer does.
#include <algorithm>
#include <deque>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr size_t kBulk = 600 * kKiB;
// What the application writes to a buffer that is its own again.
constexpr uint64_t kReused = 0xbad;

void cancel(Endpoint& endpoint, Request& request) {
  check(fi_cancel(&endpoint.get()->fid, &request), "fi_cancel");
}

void expect_end(Endpoint& endpoint, Request& request, int error, const char* how) {
  CHECK_EQ(endpoint.outcome(request), error);
  CHECK_HAS(request.error_text, how);
  request.done = false;
}

void expect_given_up(Endpoint& endpoint, Request& request) {
  expect_end(endpoint, request, FI_ETIMEDOUT, "may yet take effect");
}

bool has_any_of(const Bytes& bytes, uint64_t seed) {
  const Bytes other(bytes.size(), seed);
  for (size_t at = 0; at + 8 <= bytes.size(); at += 8)
    if (std::memcmp(&bytes[at], &other[at], 8) == 0) return true;
  return false;
}

}  // namespace

TEST_IN(kAll, a_cancelled_send_that_awaits_its_receive_is_never_delivered) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(kBulk, rank.index);
    Request request;
    if (rank.index == 0) {
      endpoint.send(1, bytes.data(), kBulk, 1, request);
      rank.barrier();
      // The receiver computes, and is woken for this.
      cancel(endpoint, request), cancel(endpoint, request);
      expect_end(endpoint, request, FI_ECANCELED, "before any receive had it");
      rank.reach(1);
      fill_pattern(bytes.data(), kBulk, 7);
      endpoint.send_now(1, bytes.data(), kBulk, 1);
      return CHECK(!request.done);
    }
    probe(endpoint, 0, 1, request);
    rank.barrier();
    while_computing(rank, [&] { rank.await(0, 1); });
    endpoint.receive_now(0, bytes.data(), kBulk, 1);
    CHECK(bytes.has(7));
  });
}

TEST_IN(kAll, a_cancelled_send_that_has_been_claimed_is_delivered) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(kBulk, rank.index);
    Request request;
    rank.index == 0 ? endpoint.send(1, bytes.data(), kBulk, 0, request)
                    : probe(endpoint, 0, 0, request, FI_CLAIM);
    rank.barrier();
    if (rank.index == 0) cancel(endpoint, request);
    // The greeting travels behind the cancel request, so the receiver has seen the request.
    greet(endpoint, 1 - rank.index);
    const iovec part{bytes.data(), kBulk};
    const fi_msg_tagged claim{&part, nullptr, 1, 0, 0, 0, &request, 0};
    if (rank.index == 1)
      endpoint.start("fi_trecvmsg", request,
                     [&] { return fi_trecvmsg(endpoint.get(), &claim, FI_CLAIM); });
    endpoint.wait(request);
    CHECK(bytes.has(0));
  });
}

// A server would have given up after a second.
TEST_IN(kAll | kSleeps,
        a_cancelled_receive_that_has_its_message_ends_truly_however_slow_the_sender) {
  const Setting copying("FI_KEEL_SINGLE_COPY", "off");
  const Setting uncached("FI_MR_CACHE_MAX_COUNT", "0");
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    Bytes bytes(kBulk, rank.index);
    Request request;
    if (rank.index == 0) {
      endpoint.send(1, bytes.data(), kBulk, 0, request);
    } else {
      probe(endpoint, 0, 0, request);
      while_stopped(rank, 0, [&] {
        endpoint.receive(0, bytes.data(), kBulk, 0, request);
        cancel(endpoint, request);
        poll_for(endpoint, std::chrono::milliseconds(1500));
        CHECK(!request.done);
      });
    }
    endpoint.wait(request);
    CHECK(bytes.has(0));
  });
}

TEST_IN(kAll, a_cancelled_transfer_that_is_under_way_with_a_live_peer_ends_truly) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(kBulk, rank.index);
    Request request;
    if (rank.index == 1) endpoint.receive(0, bytes.data(), kBulk, 0, request);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 0) {
      endpoint.send(1, bytes.data(), kBulk, 0, request);
      cancel(endpoint, request);
    }
    endpoint.wait(request);
    CHECK(bytes.has(0));
  });
}

TEST_IN(kAll, queued_operations_are_cancelled_at_once_and_the_rest_keep_their_order) {
  constexpr uint64_t kCount = 1000;
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    const size_t size = large(16 * kKiB, 64);
    if (rank.index == 1) {
      rank.await(0, 1);
      for (uint64_t number = 0; number < kCount; number += number < kCount - 10 ? 1 : 2) {
        Bytes bytes(size, kReused);
        endpoint.receive_now(0, bytes.data(), size);
        CHECK(bytes.has(number));
      }
      return;
    }
    std::deque<Bytes> buffers;
    std::deque<Request> requests(kCount);
    while_stopped(rank, 1, [&] {
      for (uint64_t number = 0; number < kCount; ++number)
        // The fence waits for the first message's answer, and holds up all behind it.
        send_with(endpoint, 1, buffers.emplace_back(size, number).data(), size, 0, requests[number],
                  number == 0   ? FI_DELIVERY_COMPLETE
                  : number == 1 ? FI_FENCE
                                : 0);
      for (uint64_t number = kCount - 9; number < kCount; number += 2) {
        cancel(endpoint, requests[number]);
        expect_end(endpoint, requests[number], FI_ECANCELED, "before it was sent");
      }
    });
    rank.reach(1);
    for (uint64_t number = 0; number < kCount; number += number < kCount - 10 ? 1 : 2)
      endpoint.wait(requests[number]);
  });
}

// Over verbs the large ones would end the link, as the next test shows.
TEST_IN(kAll | kSleeps,
        a_server_gives_up_what_a_stopped_peer_holds_up_and_that_leaves_its_buffer_alone) {
  for (const char* single_copy : {"on", "off"}) {
    const Setting copying("FI_KEEL_SINGLE_COPY", single_copy);
    run(2, serving(with_mr_mode(0)), [](Rank& rank, Endpoint& endpoint) {
      const size_t size = large(kBulk, 2 * kKiB);
      const Shared source(rank, endpoint, size, 1);
      const Shared target(rank, endpoint, size, 2);
      greet(endpoint, 1 - rank.index);
      enum { kSend, kWrite, kRead, kFetch, kKinds };
      std::vector<Bytes> buffers(kKinds, Bytes(size, 3));
      Request requests[kKinds];
      if (rank.index == 1) endpoint.receive(0, buffers[kSend].data(), size, 0, requests[kSend]);
      rank.barrier();
      if (rank.index == 0) {
        while_stopped(rank, 1, [&] {
          send_with(endpoint, 1, buffers[kSend].data(), size, 0, requests[kSend],
                    FI_DELIVERY_COMPLETE);
          endpoint.write(1, buffers[kWrite].data(), size, target.at(1), requests[kWrite]);
          endpoint.read(1, buffers[kRead].data(), size, source.at(1), requests[kRead]);
          endpoint.fetch_add(1, 0, *reinterpret_cast<uint64_t*>(buffers[kFetch].data()),
                             source.at(1), requests[kFetch]);
          for (Request& request : requests) cancel(endpoint, request);
          for (Request& request : requests) expect_given_up(endpoint, request);
          for (Bytes& bytes : buffers) fill_pattern(bytes.data(), size, kReused);
        });
      } else {
        // It gets the message as it was, or hears that it does not.
        const int outcome = endpoint.outcome(requests[kSend]);
        CHECK(outcome == FI_EREMOTEIO || (outcome == 0 && buffers[kSend].has(3)));
      }
      // The fenced send completes only after the four abandoned operations have ended.
      rank.index == 0 ? send_with(endpoint, 1, nullptr, 0, 1, requests[kSend], FI_FENCE)
                      : endpoint.receive(0, nullptr, 0, 1, requests[kSend]);
      endpoint.wait(requests[kSend]);
      exercise(endpoint, 1 - rank.index, 100 * kKiB);
      CHECK(!has_any_of(target.bytes, kReused));
      for (size_t kind = 0; kind < kKinds; ++kind)
        CHECK(rank.index == 0
                  ? buffers[kind].has(kReused) && (kind == kSend || !requests[kind].done)
                  : !has_any_of(buffers[kind], kReused));
    });
    if (!on_shm()) return;
  }
}

TEST_IN(kVerbs, only_the_end_of_its_link_takes_a_buffer_from_a_stopped_peers_device) {
  run(2, [](Rank& rank) {
    Endpoint endpoint(serving());
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    Bytes bytes(kBulk, 1);
    Request request;
    if (rank.index == 1) endpoint.receive(0, bytes.data(), kBulk, 0, request);
    rank.barrier();
    if (rank.index == 0) {
      while_stopped(rank, 1, [&] {
        endpoint.send(1, bytes.data(), kBulk, 0, request);
        cancel(endpoint, request);
        expect_given_up(endpoint, request);
        fill_pattern(bytes.data(), kBulk, kReused);
      });
    } else {
      CHECK(endpoint.outcome(request) == FI_EREMOTEIO && !has_any_of(bytes, kReused));
    }
    // The two go on by another link.
    exercise(endpoint, 1 - rank.index, 64 * kKiB);
    CHECK(endpoint.counter("peers_connected") == 2 && endpoint.counter("peers_lost") == 0);
    rank.barrier();
  });
}

// The first size goes by rendezvous. The second is eager, and stops in the middle of its fragments.
TEST_IN(kShm | kTcp | kSleeps, a_server_gives_up_a_matched_receive_whose_sender_has_stopped) {
  const Setting copying("FI_KEEL_SINGLE_COPY", "off");
  const Setting silent = no_async_progress();
  const Setting limit("FI_KEEL_EAGER_LIMIT", "512k");
  for (const size_t size : {kBulk, 400 * kKiB}) {
    run(2, serving(), [&](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      Bytes bytes(size, rank.index);
      Request request;
      while_computing(rank, [&] {
        rank.barrier();
        if (rank.index == 0) endpoint.send(1, bytes.data(), size, 0, request);
        rank.barrier();
        if (rank.index == 0) return rank.await(1, 1);
        probe(endpoint, 0, 0, request);
        endpoint.receive(0, bytes.data(), size, 0, request);
        cancel(endpoint, request);
        expect_given_up(endpoint, request);
        fill_pattern(bytes.data(), size, kReused);
        rank.reach(1);
      });
      if (rank.index == 0) CHECK_EQ(endpoint.outcome(request), size == kBulk ? FI_EREMOTEIO : 0);
      exercise(endpoint, 1 - rank.index, 100 * kKiB);
      if (rank.index == 1) CHECK(bytes.has(kReused) && !request.done);
    });
    // The second size fits in a socket's buffer, so over TCP it would not stall.
    if (on_tcp()) return;
  }
}

// When the transfer is cancelled, only a part of its buffer has crossed the TCP stream.
TEST_IN(kTcp | kSleeps, a_server_gives_up_a_transfer_that_has_stalled_half_way) {
  constexpr size_t kSize = 64 * kMiB;
  const Setting silent = no_async_progress();
  for (const bool writes : {true, false}) {
    run(2, serving(), [&](Rank& rank, Endpoint& endpoint) {
      const Shared region(rank, endpoint, rank.index == 1 ? kSize : 8, 1);
      greet(endpoint, 1 - rank.index);
      Bytes bytes(rank.index == 0 ? kSize : 0, 2);
      Request request;
      while_computing(rank, [&] {
        rank.barrier();
        if (rank.index == 1) {
          for (Patience patience("the RMA"); endpoint.counter("tcp_direct_bytes") == 0;
               patience.spend())
            endpoint.poll();
          rank.reach(1);
          return rank.await(0, 1);
        }
        writes ? endpoint.write(1, bytes.data(), kSize, region.at(1), request)
               : endpoint.read(1, bytes.data(), kSize, region.at(1), request);
        rank.await(1, 1);
        cancel(endpoint, request);
        expect_given_up(endpoint, request);
        CHECK_THAT(endpoint.counter(writes ? "tcp_sent_bytes" : "tcp_received_bytes"), >,
                   16 * kKiB);
        fill_pattern(bytes.data(), kSize, kReused);
        rank.reach(1);
      });
      rank.index == 0 ? send_with(endpoint, 1, nullptr, 0, 1, request, FI_FENCE)
                      : endpoint.receive(0, nullptr, 0, 1, request);
      endpoint.wait(request);
      CHECK(rank.index == 0 ? bytes.has(kReused) : region.bytes.has(writes ? 2 : 1));
    });
  }
}

TEST_IN(kShm | kSleeps, a_server_does_not_wait_at_its_close_for_what_it_has_given_up) {
  run(2, [](Rank& rank) {
    Endpoint endpoint(serving());
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 1) return rank.await(0, 1);
    while_stopped(rank, 1, [&] {
      Request request;
      {
        const HugeBuffer bytes(kBulk);
        endpoint.send(1, bytes.data, kBulk, 0, request);
        cancel(endpoint, request);
        expect_given_up(endpoint, request);
      }
      const CapturedErrors said;
      endpoint.close();
      CHECK_EQ(said.text(), "");
    });
    rank.reach(1);
  });
}

TEST_IN(kShm | kSleeps, a_peer_that_sends_and_never_reads_does_not_put_off_a_servers_cancellation) {
  const Setting silent = no_async_progress();
  run(2, serving(), [](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    while_computing(rank, [&] {
      rank.barrier();
      // So few that the ring never fills, which would make their sender poll.
      for (int beats = 0; rank.index == 1 && rank.step_of(0) == 0; ++beats) {
        CHECK_THAT(beats, <, 100);
        endpoint.inject(0, nullptr, 0, 1);
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
      }
      if (rank.index == 1) return;
      Request request;
      send_with(endpoint, 1, nullptr, 0, 0, request, FI_DELIVERY_COMPLETE);
      cancel(endpoint, request);
      expect_given_up(endpoint, request);
      rank.reach(1);
    });
  });
}

TEST_IN(kShm, a_null_context_cancels_nothing) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    char letter = 0;
    check(fi_trecv(endpoint.get(), &letter, 1, nullptr, 0, 0, 0, nullptr), "fi_trecv");
    check(fi_cancel(&endpoint.get()->fid, nullptr), "fi_cancel");
    endpoint.send_now(0, "k", 1);
    for (Patience patience("the receive"); endpoint.unclaimed.empty(); patience.spend())
      endpoint.poll();
    CHECK(endpoint.unclaimed[0].error == 0 && letter == 'k');
  });
}

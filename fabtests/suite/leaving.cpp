// What outlives a sender that closes, exits or is killed.
#include <unistd.h>

#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kShm, injects_arrive_though_their_sender_ends_without_a_word) {
  constexpr size_t kCount = 600;
  for (const bool is_killed : {false, true}) {
    run(2, [&](Rank& rank) {
      Endpoint endpoint;
      join(rank, endpoint);
      Bytes bytes(4 * kKiB, 0);
      if (rank.index == 0) {
        for (size_t i = 0; i < kCount; ++i)
          endpoint.inject(1, Bytes(bytes.size(), i).data(), bytes.size(), i);
        is_killed ? rank.kill(0) : _exit(0);
      }
      rank.await_end(0);
      for (size_t i = kCount; i-- > 0;) {
        endpoint.receive_now(0, bytes.data(), bytes.size(), i);
        CHECK(bytes.has(i));
      }
      CHECK_EQ(endpoint.counter("shm_eager_bytes"), kCount * bytes.size());
      // The sender has left its socket's file behind, and opening an endpoint removes such files.
      const Endpoint sweeper;
    });
  }
}

TEST_IN(kLong | kTcp, an_unfinished_send_of_300_mib_outlives_the_close_of_its_sender) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const HugeBuffer buffer(300 * kMiB);
    Request request;
    if (rank.index == 0) {
      fill_pattern(buffer.data, buffer.size, 1);
      endpoint.send(1, buffer.data, buffer.size, 0, request);
      return endpoint.close();
    }
    rank.await_end(0);
    CHECK_EQ(endpoint.counter("unexpected_bytes"), buffer.size);
    endpoint.receive_now(0, buffer.data, buffer.size);
    CHECK(has_pattern(buffer.data, buffer.size, 1));
  });
}

// No clock ends these waits, so each must see that its receiver will take nothing more.
TEST_IN(kAll, endpoints_that_close_in_a_ring_do_not_wait_for_each_other) {
  const Setting silent = no_async_progress();
  run(3, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const fi_addr_t next = (rank.index + 1) % rank.size;
    const Bytes bytes(256 * kKiB, 1);
    Request request;
    endpoint.send(next, bytes.data(), bytes.size(), 0, request);
    Request probed;
    probe(endpoint, (rank.index + 2) % rank.size, 0, probed);
    rank.barrier();
    rank.while_waiting = nullptr;
    rank.barrier();
    endpoint.close();
    CHECK(!request.done);
  });
}

TEST_IN(kShm | kTcp, a_close_drives_a_receiver_in_another_domain_of_its_process) {
  const Setting silent = no_async_progress();
  run(1, [](Rank&) {
    Endpoint sender;
    Endpoint receiver;
    Bytes bytes(kMiB, 1);
    Request request;
    sender.send(sender.insert(receiver.name()), bytes.data(), bytes.size(), 0, request);
    sender.close();
    fill_pattern(bytes.data(), bytes.size(), 2);
    CHECK_EQ(receiver.counter("unexpected_bytes"), bytes.size());
    receiver.receive_now(FI_ADDR_UNSPEC, bytes.data(), bytes.size());
    CHECK(bytes.has(1));
  });
}

// When keel's exit handler runs, destructors may already have freed the buffer for reuse.
TEST_IN(kTcp, exit_sends_nothing_more_from_the_buffer_of_an_unfinished_send) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    constexpr size_t kTail = 32 * kMiB;
    Bytes bytes(2 * kTail, rank.index);
    Request request;
    rank.index == 0 ? endpoint.send(1, bytes.data(), bytes.size(), 0, request)
                    : endpoint.receive(0, bytes.data(), bytes.size(), 0, request);
    const char* moved = rank.index == 0 ? "tcp_sent_bytes" : "tcp_received_bytes";
    rank.wait_until("the start", [&] { return endpoint.counter(moved) > 64 * kKiB; });
    rank.while_waiting = nullptr;
    rank.barrier();
    // Its answer is owed behind the buffer's bytes, so exit has something to wait for.
    Request answered;
    if (rank.index == 1) send_with(endpoint, 0, nullptr, 0, 1, answered, FI_DELIVERY_COMPLETE);
    if (rank.index == 0) {
      endpoint.receive_now(1, nullptr, 0, 1);
      CHECK_THAT(endpoint.counter(moved), <, kTail);
      std::fill(bytes.begin() + static_cast<ptrdiff_t>(endpoint.counter(moved)), bytes.end(),
                std::byte{0x5a});
      rank.reach(1);
      std::exit(0);
    }
    rank.await(0, 1);
    CHECK(endpoint.outcome(request) != 0);
    const std::vector reused(64, std::byte{0x5a});
    CHECK(memmem(bytes.data(), bytes.size(), reused.data(), reused.size()) == nullptr);
  });
}

TEST_IN(kAll, an_inject_to_a_peer_that_has_closed_is_dropped_and_counted) {
  enum End { kCloses, kIsKilled, kServes };
  for (const End end : {kCloses, kIsKilled, kServes}) {
    run(2, [&](Rank& rank) {
      Endpoint endpoint(end == kServes ? serving() : Options());
      join(rank, endpoint);
      greet(endpoint, 1 - rank.index);
      rank.barrier();
      if (rank.index == 1) return end == kIsKilled ? rank.kill(1) : void();
      Request request;
      endpoint.receive(1, nullptr, 0, 0, request);
      rank.await_end(1);
      rank.wait_until("the peer to be missed", [&] { return endpoint.counter("peers_lost") != 0; });
      const CapturedErrors said;
      const std::string failure = thrown_by([&] { endpoint.inject(1, nullptr, 0, 0); });
      CHECK_EQ(failure.empty(), end == kCloses);
      CHECK_EQ(endpoint.counter("injects_dropped"), end == kCloses ? 1 : 0);
      if (end == kCloses) CHECK_EQ(said.text(), "");
    });
  }
}

// Back-pressure: it slows a sender, and never deadlocks it.
#include <array>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// The messages that one sender may have waiting at a receiver without an overdraft.
constexpr uint64_t kWindow = 4096;

void inject_numbers(Endpoint& endpoint, fi_addr_t to, uint64_t count) {
  for (uint64_t number = 0; number < count; ++number)
    endpoint.inject(to, &number, sizeof number, 1);
}

void receive_numbers(Endpoint& endpoint, fi_addr_t from, uint64_t count) {
  for (uint64_t expected = 0, number = 0; expected < count; ++expected) {
    endpoint.receive_now(from, &number, sizeof number, 1);
    CHECK_EQ(number, expected);
  }
}

}  // namespace

TEST_IN(kAll, a_slow_receiver_holds_one_window) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const uint64_t count = large(unless_sanitized(20, 3), 2) * kWindow;
    if (rank.index == 0) {
      inject_numbers(endpoint, 1, count);
      return CHECK_THAT(endpoint.counter("credit_waits"), >, 0);
    }
    // Each message is taken only once the sender is as far ahead as it can always get.
    for (uint64_t taken = 0, number = 0; taken < count; ++taken) {
      const uint64_t ahead = std::min(count, taken == 0 ? kWindow : taken + kWindow * 3 / 4);
      for (Patience patience("the sender"); endpoint.counter("messages_received") < ahead;
           patience.spend())
        endpoint.poll();
      endpoint.receive_now(0, &number, sizeof number, 1);
      CHECK(number == taken && endpoint.counter("messages_received") <= taken + 1 + kWindow);
    }
    CHECK_EQ(endpoint.counter("credit_overdrafts"), 0);
  });
}

TEST_IN(kAll, both_ranks_may_send_everything_before_they_receive) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const uint64_t count = large(unless_sanitized(20, 3), 1) * kWindow + 100;
    inject_numbers(endpoint, 1 - rank.index, count);
    rank.barrier();
    CHECK_THAT(endpoint.counter("credit_overdrafts"), >, 0);
    receive_numbers(endpoint, 1 - rank.index, count);
  });
}

TEST_IN(kLong, the_last_of_many_messages_can_come_first_and_their_memory_goes_back) {
  constexpr uint64_t kCount = 500000;
  for (const size_t size : {8, 64}) {
    run_pair([&](Rank& rank, Endpoint& endpoint) {
      greet(endpoint, 1 - rank.index);
      Bytes bytes(size, rank.index);
      const size_t before = resident_bytes();
      rank.barrier();
      if (rank.index == 0) {
        for (uint64_t number = 0; number <= kCount; ++number)
          endpoint.inject(1, bytes.data(), size, number);
        return;
      }
      endpoint.receive_now(0, bytes.data(), size, kCount);
      CHECK_THAT(endpoint.counter("credit_overdrafts"), >=, kCount / kWindow - 1);
      CHECK_THAT((resident_bytes() - before) / kCount, <=, 160);
      // All at once, so that the requests and the completion queue have a burst too.
      for (uint64_t number = 0; number < kCount; ++number)
        check(fi_trecv(endpoint.get(), bytes.data(), size, nullptr, 0, number, 0, nullptr),
              "fi_trecv");
      for (uint64_t left = kCount; left != 0; --left)
        CHECK_EQ(fi_cq_read(endpoint.queue(), std::array<fi_cq_tagged_entry, 1>().data(), 1), 1);
      rank.wait_until("the memory to go back",
                      [&] { return resident_bytes() < before + 8 * kMiB; });
      CHECK(bytes.has(0));
    });
  }
}

TEST_IN(kAll, a_fenced_send_does_not_wait_for_injects_to_be_received) {
  Options options;
  options.caps |= FI_FENCE;
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kCount = 300;
    Bytes bytes(4 * kKiB, rank.index);
    if (rank.index == 0) {
      for (size_t i = 0; i < kCount; ++i) endpoint.inject(1, bytes.data(), bytes.size(), 1);
      Request request;
      send_with(endpoint, 1, nullptr, 0, 2, request, FI_FENCE);
      return endpoint.wait(request);
    }
    endpoint.receive_now(0, nullptr, 0, 2);
    for (size_t i = 0; i < kCount; ++i) endpoint.receive_now(0, bytes.data(), bytes.size(), 1);
    CHECK(bytes.has(0) && path_counter(endpoint, "eager_bytes") == kCount * bytes.size());
    CHECK_THAT(endpoint.counter("credit_overdrafts"), >, 0);
  });
}

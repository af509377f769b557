// Asynchronous progress: nobody waits for a rank that computes.
#include "fabtests/suite/suite.h"

using namespace keel::test;
using std::chrono::milliseconds;

namespace {

// Without FI_MR_ALLOCATED, no device serves a region alone.
const Options& by_software() {
  static const Options options = with_mr_mode(0);
  return options;
}

uint64_t runs(const Endpoint& endpoint) { return endpoint.counter("async_progress_runs"); }

// Long enough for both threads to be asleep again, and for no first call to be pending.
void rest() { std::this_thread::sleep_for(milliseconds(on_verbs() ? 300 : 50)); }

// Rank 0 runs `active` while rank 1, which has run `prepare`, makes no call.
void beside_computing(Rank& rank, const std::function<void()>& prepare,
                      const std::function<void()>& active) {
  rank.barrier();
  if (rank.index == 1) {
    while_computing(rank, [&] {
      rest();
      prepare();
      rank.reach(1);
      rank.await(0, 1);
    });
    return;
  }
  while_computing(rank, [&] { rank.await(1, 1); });
  active();
  rank.reach(1);
}

}  // namespace

TEST_IN(kAll, a_computing_target_serves_puts_gets_and_atomics) {
  for (const bool have_met : {true, false}) {
    run(2, by_software(), [&](Rank& rank, Endpoint& endpoint) {
      const size_t size = large(kMiB, 256 * kKiB);
      const Shared shared(rank, endpoint, size, 1);
      if (have_met) greet(endpoint, 1 - rank.index);
      beside_computing(
          rank, [] {},
          [&] {
            for (const size_t part : {size_t{8}, size}) {
              Bytes bytes(part, part);
              Request request;
              endpoint.write(1, bytes.data(), part, shared.at(1), request);
              endpoint.wait(request);
              rest();
              fill_pattern(bytes.data(), part, 0);
              endpoint.read(1, bytes.data(), part, shared.at(1), request);
              endpoint.wait(request);
              rest();
              const uint64_t nothing = 0;
              uint64_t fetched = 0;
              endpoint.fetch_add(1, nothing, fetched, shared.at(1), request);
              endpoint.wait(request);
              CHECK(bytes.has(part) && fetched == pattern_word(part, 0));
              rest();
            }
          });
      if (rank.index == 0) return;
      // The counter takes the worker's lock, which orders the thread's writes before our reads.
      CHECK_THAT(runs(endpoint), >, 0);
      CHECK(shared.bytes.has(size));
    });
  }
}

// A connection is kept from the second nudge within a second, so a slow host may need more turns.
TEST_IN(kTcp, nudges_that_follow_each_other_share_a_connection) {
  run(2, by_software(), [&](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 8, 1);
    greet(endpoint, 1 - rank.index);
    const auto saved = [&] {
      return endpoint.counter("nudges_sent") - endpoint.counter("tcp_nudge_connects");
    };
    beside_computing(
        rank, [] {},
        [&] {
          for (Patience patience("nudges without a dial"); saved() < 10; patience.check_clock()) {
            Bytes bytes(8, 0);
            Request request;
            endpoint.read(1, bytes.data(), bytes.size(), shared.at(1), request);
            endpoint.wait(request);
            CHECK(bytes.has(1));
            rest();
          }
          CHECK_THAT(endpoint.counter("tcp_nudge_connects"), >, 0);
        });
  });
}

// Rank 1 answers each message at once, until its link holds an acknowledgement for an answer that
// then never comes.
TEST_IN(kTcp, an_acknowledgement_that_waits_for_a_send_leaves_though_its_sender_computes) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    char token = 0;
    for (Patience patience("a held answer"); rank.step_of(1) == 0; patience.check_clock()) {
      Request sent;
      Request received;
      endpoint.receive(1 - rank.index, &token, 1, 0, received);
      if (rank.index == 0) {
        send_with(endpoint, 1, "x", 1, 0, sent, FI_DELIVERY_COMPLETE);
        endpoint.wait(sent);
        rank.wait_until("the answer", [&] { return received.done || rank.step_of(1) != 0; });
        if (received.done) continue;
        CHECK_EQ(fi_cancel(&endpoint.get()->fid, &received), 0);
        CHECK_EQ(endpoint.outcome(received), FI_ECANCELED);
        return rank.reach(1);
      }
      const uint64_t held = endpoint.counter("tcp_held_answers");
      endpoint.wait(received);
      if (endpoint.counter("tcp_held_answers") == held) {
        endpoint.inject(0, "y", 1, 0);
      } else {
        rank.reach(1);
        while_computing(rank, [&] { rank.await(0, 1); });
      }
    }
    rank.reach(1);
  });
}

TEST_IN(kAll, a_large_send_ends_while_its_receiver_computes) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(large(4 * kMiB, 256 * kKiB), rank.index);
    Request request;
    greet(endpoint, 1 - rank.index);
    beside_computing(
        rank, [&] { endpoint.receive(0, bytes.data(), bytes.size(), 0, request); },
        [&] { endpoint.send_now(1, bytes.data(), bytes.size()); });
    if (rank.index == 1) endpoint.wait(request);
    CHECK(bytes.has(0) && (rank.index == 0 || runs(endpoint) > 0));
  });
}

// The receiver names no source, so it has nobody to nudge until the sender's thread has begun.
TEST_IN(kAll, messages_arrive_while_their_sender_computes) {
  const Setting pipelined("FI_KEEL_SINGLE_COPY", "off");
  for (const bool have_met : {true, false}) {
    run_pair([&](Rank& rank, Endpoint& endpoint) {
      // More small ones than a ring or a send queue holds, and a large one behind them.
      std::vector<Request> requests(300);
      Bytes bytes(large(4 * kMiB, 256 * kKiB), rank.index);
      const auto size_of = [&](size_t i) { return i + 1 < requests.size() ? 1000 : bytes.size(); };
      if (have_met) greet(endpoint, 1 - rank.index);
      beside_computing(
          rank,
          [&] {
            for (size_t i = 0; i < requests.size(); ++i)
              check(fi_tsend(endpoint.get(), bytes.data(), size_of(i), nullptr, 0, i, &requests[i]),
                    "fi_tsend");
          },
          [&] {
            for (size_t i = 0; i < requests.size(); ++i)
              endpoint.receive_now(FI_ADDR_UNSPEC, bytes.data(), size_of(i), i);
          });
      CHECK(bytes.has(1));
      if (rank.index == 0) return;
      CHECK_THAT(runs(endpoint), >, 0);
      for (Request& request : requests) endpoint.wait(request);
    });
  }
}

// As when a halo exchange ends with a neighbour on the same node.
TEST_IN(kVerbs, a_chain_with_fi_more_that_ends_on_another_path_goes_while_its_sender_computes) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    for (const fi_addr_t peer : {1 - rank.index, rank.index}) greet(endpoint, peer);
    uint64_t value = rank.index;
    Request requests[2];
    beside_computing(
        rank,
        [&] {
          send_with(endpoint, 0, &value, 8, 0, requests[0], FI_MORE);
          send_with(endpoint, 1, &value, 8, 0, requests[1], 0);
        },
        [&] { endpoint.receive_now(1, &value, 8); });
    CHECK_EQ(value, 1);
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_VERBS);
    if (rank.index == 0) return;
    for (Request& request : requests) endpoint.wait(request);
  });
}

TEST_IN(kAll, a_put_lands_while_both_sides_compute) {
  run(2, by_software(), [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, large(kMiB, 256 * kKiB), rank.index);
    greet(endpoint, 1 - rank.index);
    rank.barrier();
    Request request;
    while_computing(rank, [&] {
      rest();
      rank.barrier();
      if (rank.index == 0) {
        endpoint.write(1, shared.bytes.data(), shared.bytes.size(), shared.at(1), request);
        return rank.await(1, 1);
      }
      // Only the thread's last write changes this word.
      const auto* last = reinterpret_cast<const volatile uint64_t*>(&shared.bytes.back() - 7);
      rank.wait_until("the put", [&] { return *last == pattern_word(0, shared.bytes.size() - 8); });
      rank.reach(1);
    });
    if (rank.index == 0) endpoint.wait(request);
    rank.barrier();
    CHECK(runs(endpoint) > 0 || rank.index == 0);
    CHECK(shared.bytes.has(0));
  });
}

// On verbs the injects use up the receive buffers, so no nudge can arrive.
TEST_IN(kAll, a_computing_receiver_takes_a_window_of_injects_and_no_more) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    constexpr uint64_t kWindow = 4096;
    greet(endpoint, 1 - rank.index);
    beside_computing(
        rank, [] {},
        [&] {
          for (uint64_t number = 1; number < kWindow; ++number)
            endpoint.inject(1, &number, sizeof number, 1);
          for (const auto end = Clock::now() + milliseconds(200); Clock::now() < end;)
            CHECK_EQ(fi_tinject(endpoint.get(), nullptr, 0, 1, 2), -FI_EAGAIN);
        });
    if (rank.index == 0) return;
    CHECK_EQ(endpoint.counter("credit_overdrafts"), 0);
    CHECK(on_tcp() || runs(endpoint) > 0);
    for (uint64_t expected = 1, number = 0; expected < kWindow; ++expected) {
      endpoint.receive_now(0, &number, sizeof number, 1);
      CHECK_EQ(number, expected);
    }
  });
}

// The first put's target is stopped, so the progress thread is asleep when the second put starts.
TEST_IN(kAll, one_stalled_operation_does_not_hide_the_next) {
  run(3, by_software(), [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 8, rank.index);
    for (const fi_addr_t peer : {1, 2})
      if (rank.index == 0 || rank.index == peer) greet(endpoint, peer - rank.index);
    Request requests[2];
    while_computing(rank, [&] {
      rank.barrier();
      if (rank.index == 2) {
        const auto* word = reinterpret_cast<const volatile uint64_t*>(shared.bytes.data());
        rank.wait_until("the put", [&] { return *word == pattern_word(0, 0); });
        rank.reach(1);
      } else if (rank.index == 0) {
        while_stopped(rank, 1, [&] {
          for (const fi_addr_t peer : {1, 2}) {
            rest();
            endpoint.write(peer, shared.bytes.data(), 8, shared.at(peer), requests[peer - 1]);
          }
          rank.await(2, 1);
        });
      }
    });
    if (rank.index == 0)
      for (Request& request : requests) endpoint.wait(request);
    rank.barrier();
    CHECK(shared.bytes.has(0) && (rank.index != 2 || runs(endpoint) > 0));
  });
}

TEST_IN(kAll, an_initiator_that_sleeps_nudges_too) {
  Options options = by_software();
  options.wait_object = FI_WAIT_UNSPEC;
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 8, rank.index);
    greet(endpoint, 1 - rank.index);
    beside_computing(
        rank, [] {},
        [&] {
          uint64_t word = 0;
          Request request;
          endpoint.read(1, &word, sizeof word, shared.at(1), request);
          fi_cq_tagged_entry entry;
          CHECK(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 60000) == 1 &&
                word == pattern_word(1, 0));
        });
    CHECK(rank.index == 0 || runs(endpoint) > 0);
  });
}

TEST_IN(kAll, with_async_progress_off_a_computing_target_is_waited_for) {
  const Setting off("FI_KEEL_ASYNC_PROGRESS", "No");
  run(2, by_software(), [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 8, rank.index);
    greet(endpoint, 1 - rank.index);
    Request request;
    beside_computing(
        rank, [] {},
        [&] {
          endpoint.write(1, shared.bytes.data(), 8, shared.at(1), request);
          poll_for(endpoint, milliseconds(200));
          CHECK(!request.done);
        });
    if (rank.index == 0) endpoint.wait(request);
    rank.barrier();
    CHECK(runs(endpoint) == 0 && endpoint.counter("nudges_sent") == 0);
  });
}

TEST_IN(kVerbs, freed_memory_is_unpinned_though_its_process_never_polls_again) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const auto pinned_kib = [] {
      const std::string status = read_file("/proc/self/status");
      return std::stoul(status.substr(status.find("VmPin:") + 6));
    };
    greet(endpoint, 1 - rank.index);
    const size_t before = pinned_kib();
    {
      const HugeBuffer buffer(kMiB);
      rank.index == 0 ? endpoint.send_now(1, buffer.data, kMiB)
                      : endpoint.receive_now(0, buffer.data, kMiB);
      while_computing(rank, [&] { rank.barrier(), rest(); });
      CHECK_EQ(pinned_kib(), before + 1024);
    }
    while_computing(
        rank, [&] { rank.wait_until("the unpinning", [&] { return pinned_kib() == before; }); });
  });
}

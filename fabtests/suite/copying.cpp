// The ways in which large payloads cross shared memory, and the choice among them.
#include <valgrind/memcheck.h>

#include <random>

#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kShm, all_three_copy_methods_are_measured) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const bool allowed = endpoint.path(1 - rank.index).path == FI_KEEL_PATH_SINGLE_COPY;
    Bytes bytes(4 * kMiB, 0);
    for (uint64_t round = 0; round < 8; ++round)
      pass(rank, endpoint, bytes.data(), bytes.size(), round);
    fi_keel_copy_choice choice{sizeof choice, {}, {}};
    check(endpoint.extension().copy_choice(endpoint.get(), bytes.size(), &choice), "copy_choice");
    // While its lane warms up, the pipeline may be chosen though it has measured slower.
    for (const double time : choice.nanoseconds)
      CHECK((time > 0) == (allowed && rank.index == 1) &&
            time >= choice.nanoseconds[choice.method] *
                        (choice.method == FI_KEEL_COPY_PIPELINED ? 0.65 : 1));
  });
}

// A split transfer ends just after the ones that overtook it, which once made it seem free.
TEST_IN(kContainers, a_window_of_messages_does_not_flatter_the_split_method) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    Bytes bytes(kMiB, 1);
    std::vector<Request> requests(64);
    rank.barrier();
    for (Request& request : requests)
      rank.index == 0 ? endpoint.send(1, bytes.data(), kMiB, 0, request)
                      : endpoint.receive(0, bytes.data(), kMiB, 0, request);
    for (Request& request : requests) endpoint.wait(request);
    fi_keel_copy_choice choice{sizeof choice, {}, {}};
    check(endpoint.extension().copy_choice(endpoint.get(), kMiB, &choice), "copy_choice");
    // No machine copies 512 KiB in 2 us.
    if (rank.index == 1) CHECK_THAT(choice.nanoseconds[FI_KEEL_COPY_SPLIT], >, 2000.0);
  });
}

TEST_IN(kContainers, a_receiver_finishes_while_its_sender_computes) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    // The opening rounds go through all three methods.
    for (uint64_t round = 1; round <= 6; ++round) {
      Bytes bytes(2 * kMiB, rank.index == 0 ? round : 0);
      Request request;
      if (rank.index == 0) {
        endpoint.send(1, bytes.data(), bytes.size(), 0, request);
        const auto polling = std::exchange(rank.while_waiting, nullptr);
        rank.await(1, round);
        rank.while_waiting = polling;
        endpoint.wait(request);
      } else {
        endpoint.receive_now(0, bytes.data(), bytes.size());
        CHECK(bytes.has(round));
        rank.reach(round);
      }
      rank.barrier();
    }
    if (rank.index == 1) CHECK_THAT(direct_bytes(endpoint), >, 11 * kMiB);
  });
}

TEST_IN(kContainers, a_window_of_split_messages_does_not_run_out_of_gates) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    // Each size has opening rounds of its own, of which two are split.
    std::vector<Bytes> buffers;
    for (size_t size = 64 * kKiB; size <= 4 * kMiB; size *= 2)
      for (int round = 0; round < 6; ++round)
        buffers.emplace_back(size, rank.index == 0 ? buffers.size() : 99);
    std::vector<Request> requests(buffers.size());
    for (size_t i = 0; i < buffers.size() && rank.index == 1; ++i)
      endpoint.receive(0, buffers[i].data(), buffers[i].size(), 0, requests[i]);
    const auto polling = std::exchange(rank.while_waiting, nullptr);
    for (size_t i = 0; i < buffers.size() && rank.index == 0; ++i)
      endpoint.send(1, buffers[i].data(), buffers[i].size(), 0, requests[i]);
    rank.barrier();
    rank.while_waiting = polling;
    for (size_t i = 0; i < buffers.size(); ++i) {
      endpoint.wait(requests[i]);
      CHECK(buffers[i].has(i));
      fi_keel_copy_choice choice{sizeof choice, {}, {}};
      check(endpoint.extension().copy_choice(endpoint.get(), buffers[i].size(), &choice),
            "copy_choice");
      if (rank.index == 1 && i % 6 == 5) CHECK(choice.nanoseconds[FI_KEEL_COPY_SPLIT] > 0);
    }
  });
}

TEST_IN(kShm, every_staging_carries_right_bytes_to_several_peers) {
  run(3, [](Rank& rank) {
    setenv("FI_KEEL_SINGLE_COPY", "off", 1);
    Endpoint endpoint;
    join(rank, endpoint);
    std::mt19937 random(1);
    for (uint64_t round = 0; round < 400; ++round) {
      // Odd sizes and offsets, in two pieces, so that no copy is aligned.
      const size_t size = 1000 + random() % (size_t{4000} << round % 7);
      const size_t cut = random() % size;
      Bytes bytes(size, rank.index == 0 ? round : 0);
      if (rank.index != 0) endpoint.receive_now(0, bytes.data(), size);
      CHECK(bytes.has(round));
      if (rank.index != 0) continue;
      const iovec parts[] = {{bytes.data(), cut}, {bytes.data() + cut, size - cut}};
      Request requests[2];
      for (const fi_addr_t to : {1, 2})
        endpoint.start("fi_tsendv", requests[to - 1], [&] {
          return fi_tsendv(endpoint.get(), parts, nullptr, 2, to, 0, &requests[to - 1]);
        });
      for (Request& request : requests) endpoint.wait(request);
    }
    const uint64_t streamed = endpoint.counter("shm_streamed_bytes");
    CHECK_EQ(endpoint.counter("shm_lane_bytes") > streamed, rank.index == 0);
#ifdef __x86_64__
    CHECK_EQ(streamed > 0, rank.index == 0);
#endif
    rank.barrier();
  });
}

// The bytes that a sender samples stay the same here, so that it takes the messages for repeats.
TEST_IN(kContainers, an_offered_answer_is_right_whether_or_not_it_is_fetched) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const fi_addr_t peer = 1 - rank.index;
    CHECK_EQ(endpoint.path(peer).path, FI_KEEL_PATH_SINGLE_COPY);
    pin_to_core(rank.index);
    const auto fill = [](Bytes& bytes, uint64_t round) { fill_pattern(&bytes[64], 1024, round); };
    for (const size_t size : {9 * kKiB + 1, 30 * kKiB}) {
      Bytes out(size, 1);
      Bytes in(size, 0);
      Bytes expected(size, 1);
      const uint64_t offered = endpoint.counter("shm_offered_bytes");
      const uint64_t fetched = endpoint.counter("shm_fetched_bytes");
      uint64_t round = 0;
      // The ranks may share a core for a while, and then nothing is fetched in time.
      for (Patience patience("a fetch");; patience.check_clock()) {
        for (const uint64_t end = round + 1024; round < end; ++round) {
          const auto send = [&] {
            fill(out, round);
            endpoint.send_now(peer, out.data(), size);
            fill(out, ~round);
          };
          if (rank.index == 0) send();
          // Now and then the receiver is late, or has posted no receive.
          if (round % 5 == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
          if (Request found; round % 3 == 0) probe(endpoint, peer, 0, found);
          endpoint.receive_now(peer, in.data(), size);
          if (rank.index == 1) send();
          fill(expected, round);
          CHECK(in == expected);
        }
        const auto offers = rank.gather(endpoint.counter("shm_offered_bytes") - offered);
        const auto fetches = rank.gather(endpoint.counter("shm_fetched_bytes") - fetched);
        CHECK(fetches[0] <= offers[1] && fetches[1] <= offers[0]);
        if (const uint64_t all = fetches[0] + fetches[1]; all != 0 && all < offers[0] + offers[1])
          break;
      }
    }
  });
}

TEST_IN(kContainers, an_answer_that_could_be_offered_completes_while_its_receiver_computes) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    rank.barrier();
    rank.while_waiting = nullptr;
    Bytes bytes(16 * kKiB, 1);
    for (uint64_t round = 1; round <= 200; ++round) {
      if (rank.index == 0) {
        endpoint.receive_now(1, nullptr, 0);
        endpoint.send_now(1, bytes.data(), bytes.size());
        rank.reach(round);
      } else {
        endpoint.send_now(0, nullptr, 0);
        rank.await(0, round);
        bytes = Bytes(bytes.size(), 0);
        endpoint.receive_now(0, bytes.data(), bytes.size());
        CHECK(bytes.has(1));
      }
    }
    CHECK_EQ(endpoint.counter("shm_offered_bytes") > 0, rank.index == 0);
    CHECK_EQ(endpoint.counter("shm_fetched_bytes"), 0);
  });
}

TEST_IN(kLong, a_rank_among_many_maps_no_bounce_buffer) {
  constexpr size_t kRanks = 20;
  run(kRanks, {}, [](Rank& rank, Endpoint& endpoint) {
    const Bytes out(32 * kKiB, 1);
    Bytes in(32 * kKiB, 0);
    for (size_t step = 0; step < 64 * (kRanks - 1); ++step) {
      const size_t distance = 1 + step % (kRanks - 1);
      Request sent;
      endpoint.send((rank.index + distance) % kRanks, out.data(), out.size(), 0, sent);
      endpoint.receive_now((rank.index + kRanks - distance) % kRanks, in.data(), in.size());
      endpoint.wait(sent);
    }
    CHECK(in.has(1));
    CHECK_EQ(endpoint.counter("shm_lane_bytes"), 0);
  });
}

// Another process writes some of these bytes, which memcheck cannot see.
TEST_IN(kMemcheck, received_bytes_are_defined) {
  CHECK(RUNNING_ON_VALGRIND != 0);
  run_pair_with("FI_KEEL_SINGLE_COPY", "on", [](Rank& rank, Endpoint& endpoint) {
    Shared shared(rank, endpoint, kMiB, 1);
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    for (int round = 0; round < 12; ++round) {
      const bool gets = round % 3 == 0;
      if (rank.index == 0 && !gets) endpoint.send_now(1, shared.bytes.data(), kMiB);
      if (rank.index == 0) continue;
      const auto fresh = std::make_unique_for_overwrite<std::byte[]>(kMiB);
      Request request;
      gets ? endpoint.read(0, fresh.get(), kMiB, shared.at(0), request)
           : endpoint.receive(0, fresh.get(), kMiB, 0, request);
      endpoint.wait(request);
      CHECK_EQ(VALGRIND_CHECK_MEM_IS_DEFINED(fresh.get(), kMiB), 0);
    }
    rank.barrier();
    if (rank.index == 0) CHECK_THAT(endpoint.counter("shm_single_copy_bytes"), >, 0);
    // A close asks whether the buffer's pages are mapped, and they hold other blocks too.
    Endpoint brief(endpoint, {});
    Request unfinished;
    brief.send(brief.insert(endpoint.name()), shared.bytes.data(), kMiB, 0, unfinished);
    brief.close();
    CHECK_EQ(VALGRIND_COUNT_ERRORS, 0);
  });
}

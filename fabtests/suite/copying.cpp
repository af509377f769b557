// The ways in which large payloads cross shared memory, and the choice among them.
#include <random>

#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kShm, all_three_copy_methods_are_measured) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const bool allowed = endpoint.path(1 - rank.index).path == FI_KEEL_PATH_SINGLE_COPY;
    Bytes bytes(4 * kMiB, 0);
    for (uint64_t round = 0; round < 8; ++round) {
      if (rank.index == 0) fill_pattern(bytes.data(), bytes.size(), round);
      rank.index == 0 ? endpoint.send_now(1, bytes.data(), bytes.size())
                      : endpoint.receive_now(0, bytes.data(), bytes.size());
      CHECK(bytes.has(round));
    }
    fi_keel_copy_choice choice{sizeof choice, {}, {}};
    check(endpoint.extension().copy_choice(endpoint.get(), bytes.size(), &choice), "copy_choice");
    // The pipeline may be on probation while its lane warms up.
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

// Messages: sizes, order and the calls that carry them.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <random>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

std::vector<size_t> boundary_sizes() {
  std::vector<size_t> sizes{0, 1, 8};
  for (const size_t boundary :
       {size_t{16}, size_t{32}, size_t{64}, size_t{192}, 4 * kKiB, 16 * kKiB, 16 * kKiB + 128,
        32 * kKiB, 48 * kKiB, 64 * kKiB, 256 * kKiB})
    sizes.insert(sizes.end(), {boundary - 1, boundary, boundary + 1});
  sizes.insert(sizes.end(), {kMiB + 3, 4 * kMiB});
  if (!on_verbs()) sizes.insert(sizes.end(), {8 * kMiB + 1, 64 * kMiB});
  return sizes;
}

// Sends each size to a posted receive and to one that comes late. Returns the bytes sent.
size_t send_every_size(Rank& rank, Endpoint& endpoint) {
  size_t total = 0;
  uint64_t tag = 0;
  for (const size_t size : boundary_sizes()) {
    for (const bool expected : {true, false}) {
      total += size;
      Request request;
      if (++tag; rank.index == 0) {
        const Bytes out(size, tag);
        if (expected) rank.await(1, tag);
        endpoint.send_now(1, out.data(), size, tag);
        continue;
      }
      // The bytes after the message must stay as they are.
      Bytes in(size + 8, 0);
      fill_pattern(in.data() + size, 8, 0);
      if (!expected) probe(endpoint, 0, tag, request);
      endpoint.receive(0, in.data(), in.size(), tag, request);
      rank.reach(tag);
      endpoint.wait(request);
      CHECK_EQ(request.entry.len, size);
      CHECK_EQ(request.entry.tag, tag);
      CHECK_EQ(request.entry.flags, FI_RECV | FI_TAGGED);
      CHECK(has_pattern(in.data(), size, tag) && has_pattern(in.data() + size, 8, 0));
    }
  }
  if (rank.index == 1) CHECK_EQ(endpoint.counter("messages_unexpected"), tag / 2);
  return total;
}

}  // namespace

TEST_IN(kAll, every_size_arrives_exactly) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const size_t total = send_every_size(rank, endpoint);
    CHECK_THAT(path_counter(endpoint, "eager_bytes"), >, 0);
    if (on_verbs() && rank.index == 1) {
      CHECK_EQ(endpoint.counter("verbs_eager_bytes") + endpoint.counter("verbs_rdma_read_bytes"),
               total);
      CHECK_THAT(endpoint.counter("verbs_rdma_read_bytes"), >, 8 * kMiB);
    }
    if (on_tcp() && rank.index == 1) {
      CHECK_EQ(endpoint.counter("tcp_eager_bytes") + direct_bytes(endpoint), total);
      CHECK_THAT(direct_bytes(endpoint), >, 8 * kMiB);
    }
  });
}

// The test moves four times the traffic after which keel gives a block a huge page.
TEST_IN(kShm, reused_buffers_get_huge_pages_unless_that_is_off) {
  const auto is_never = [](const std::string& name) {
    const std::string choice = read_file("/sys/kernel/mm/transparent_hugepage/" + name);
    return choice.empty() || choice.find("[never]") != std::string::npos;
  };
  // A kernel that knows MADV_COLLAPSE accepts it for no bytes.
  const bool can = !is_never("enabled") && !is_never("defrag") && madvise(nullptr, 0, 25) == 0;
  for (const bool is_on : {true, false}) {
    run_pair_with("FI_KEEL_HUGE_PAGES", is_on ? "on" : "off", [&](Rank& rank, Endpoint& endpoint) {
      Bytes bytes(6 * kMiB, rank.index);
      for (int round = 0; round < 400; ++round)
        rank.index == 0 ? endpoint.send_now(1, bytes.data(), bytes.size())
                        : endpoint.receive_now(0, bytes.data(), bytes.size());
      const auto has_some = [&] { return endpoint.counter("huge_pages") != 0; };
      if (is_on && can) rank.wait_until("a huge page", has_some);
      CHECK(has_some() == (is_on && can) && bytes.has(0));
    });
  }
}

TEST_IN(kShm, every_size_arrives_by_single_copy) {
  run_pair_with("FI_KEEL_SINGLE_COPY", "ON", [](Rank& rank, Endpoint& endpoint) {
    const size_t total = send_every_size(rank, endpoint);
    // Yama forbids it on many hosts; the container tests cover each cause.
    const bool allowed = endpoint.path(1 - rank.index).path == FI_KEEL_PATH_SINGLE_COPY;
    const char* path = allowed ? "shm_single_copy_bytes" : "shm_pipelined_bytes";
    if (rank.index == 1)
      CHECK_EQ(endpoint.counter("shm_eager_bytes") + endpoint.counter(path), total);
  });
}

// TCP pipelines only buffers in several pieces, which have a test of their own.
TEST_IN(kShm | kVerbs, every_size_arrives_through_the_pipeline) {
  const Pipelining pipelining;
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const size_t total = send_every_size(rank, endpoint);
    CHECK_EQ(path_counter(endpoint, "eager_bytes") + path_counter(endpoint, "pipelined_bytes"),
             total);
    CHECK_THAT(path_counter(endpoint, "pipelined_bytes"), >, 8 * kMiB);
    CHECK_EQ(direct_bytes(endpoint), 0);
  });
}

TEST_IN(kAll, the_eager_limit_moves_the_switch_point) {
  for (const auto& [text, limit] : {std::pair{"1 KiB", kKiB}, std::pair{"200k", 200 * kKiB}}) {
    run_pair_with("FI_KEEL_EAGER_LIMIT", text, [limit = limit](Rank& rank, Endpoint& endpoint) {
      for (const size_t size : {limit, limit + 1}) {
        Bytes bytes(size, rank.index);
        rank.index == 0 ? endpoint.send_now(1, bytes.data(), size)
                        : endpoint.receive_now(0, bytes.data(), size);
        CHECK(bytes.has(0));
        CHECK_EQ(path_counter(endpoint, "eager_bytes"), limit);
      }
    });
  }
}

TEST_IN(kAll, messages_of_all_sizes_match_in_the_order_sent) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    std::mt19937 random(7);
    const size_t count = large(600, 120);
    std::deque<Bytes> buffers;
    std::vector<size_t> sizes;
    std::vector<Request> requests(count);
    for (size_t i = 0; i < count; ++i) {
      sizes.push_back(random() % (size_t{2} << random() % 18));
      Bytes& bytes = buffers.emplace_back(rank.index == 0 ? sizes[i] : 256 * kKiB,
                                          rank.index == 0 ? i : count);
      if (rank.index == 0) {
        endpoint.send(1, bytes.data(), bytes.size(), i, requests[i]);
      } else {
        endpoint.receive(i % 2 == 0 ? 0 : FI_ADDR_UNSPEC, bytes.data(), bytes.size(), 0,
                         requests[i], UINT64_MAX);
        if (i % 7 == 0) endpoint.wait(requests[i]);
      }
    }
    for (size_t i = 0; i < count; ++i) {
      endpoint.wait(requests[i]);
      if (rank.index == 1)
        CHECK(requests[i].entry.tag == i && requests[i].entry.len == sizes[i] &&
              has_pattern(buffers[i].data(), sizes[i], i));
    }
  });
}

TEST_IN(kAll, iovs_are_gathered_and_scattered) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    for (const size_t size : {size_t{24}, size_t{3000}, 20 * kKiB, 300 * kKiB, 600 * kKiB}) {
      // The pieces lie in reverse, and the two sides cut at different places.
      const size_t cut = rank.index == 0 ? size / 3 : size - 5;
      const Bytes whole(size, 1);
      Bytes bytes(size, 0);
      const iovec parts[] = {
          {bytes.data() + size - cut, cut}, {nullptr, 0}, {bytes.data(), size - cut}};
      Request request;
      if (rank.index == 0) {
        std::rotate_copy(whole.begin(), whole.begin() + static_cast<long>(cut), whole.end(),
                         bytes.begin());
        endpoint.start("fi_sendv", request,
                       [&] { return fi_sendv(endpoint.get(), parts, nullptr, 3, 1, &request); });
      } else {
        check(fi_recvv(endpoint.get(), parts, nullptr, 3, 0, &request), "fi_recvv");
      }
      endpoint.wait(request);
      std::rotate(bytes.begin(), bytes.end() - static_cast<long>(cut), bytes.end());
      CHECK(bytes.has(1) && (request.entry.flags & FI_MSG) != 0);
    }
  });
}

TEST_IN(kAll, an_inject_frees_its_buffer_and_carries_data) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const size_t size = endpoint.info().tx_attr->inject_size;
    Bytes bytes(size + 1, 0);
    for (uint64_t round = 0; round < 100; ++round) {
      const uint64_t data = 0xfedcba9876543210 + round;
      Request request;
      if (rank.index == 0) {
        fill_pattern(bytes.data(), size, round);
        endpoint.retry("fi_tinjectdata", [&] {
          return fi_tinjectdata(endpoint.get(), bytes.data(), size, data, 1, 0);
        });
        continue;
      }
      endpoint.receive(0, bytes.data(), size, 0, request);
      endpoint.wait(request);
      CHECK(has_pattern(bytes.data(), size, round) &&
            (request.entry.flags & FI_REMOTE_CQ_DATA) != 0);
      CHECK_EQ(request.entry.data, data);
    }
    CHECK_EQ(fi_tinject(endpoint.get(), bytes.data(), size + 1, 0, 0), -FI_EMSGSIZE);
    CHECK(endpoint.unclaimed.empty());
  });
}

TEST_IN(kShm | kTcp, a_sender_that_only_injects_gets_its_credit_back) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    rank.while_waiting = nullptr;
    greet(endpoint, 1 - rank.index);
    Bytes bytes(4 * kKiB, 0);
    for (uint64_t step = 1; step <= 600; ++step) {
      if (rank.index == 0) {
        fill_pattern(bytes.data(), bytes.size(), step);
        CHECK_EQ(fi_tinject(endpoint.get(), bytes.data(), bytes.size(), 1, 0), 0);
        rank.await(1, step);
      } else {
        endpoint.receive_now(0, bytes.data(), bytes.size());
        CHECK(bytes.has(step));
        rank.reach(step);
      }
    }
    CHECK_EQ(endpoint.counter("shm_pipelined_bytes"), 0);
  });
}

TEST_IN(kAll, a_long_message_is_truncated_and_the_next_is_whole) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    for (const size_t size : {size_t{20}, 30 * kKiB, 200 * kKiB}) {
      for (const size_t room : {size_t{0}, size / 2, size}) {
        Bytes bytes(size, rank.index);
        Request request;
        if (rank.index == 0) {
          endpoint.send_now(1, bytes.data(), size, 5);
          continue;
        }
        endpoint.receive(0, bytes.data(), room, 5, request);
        CHECK_EQ(endpoint.outcome(request), room < size ? FI_ETRUNC : 0);
        CHECK(request.entry.len == room && request.overflow == size - room &&
              request.entry.tag == 5);
        const Bytes before(size, 1);
        CHECK(has_pattern(bytes.data(), room, 0) &&
              std::memcmp(bytes.data() + room, before.data() + room, size - room) == 0);
        if (room < size)
          CHECK_HAS(request.error_text,
                    peer_name(rank, 0) + ": a message of " + std::to_string(size));
      }
    }
  });
}

TEST_IN(kAll, an_endpoint_sends_to_itself_whatever_its_transports) {
  run(1, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    exercise(endpoint, 0, 3 * kMiB);
    CHECK_EQ(endpoint.path(0).path, FI_KEEL_PATH_SELF);
  });
}

TEST_IN(kVerbs | kTcp, one_endpoint_serves_itself_a_local_and_a_remote_peer) {
  run(3, [](Rank& rank) {
    // Ranks 0 and 2 have shared memory, and rank 1 on the other device does not.
    if (rank.index != 1) unsetenv("FI_KEEL_TRANSPORTS");
    Endpoint endpoint;
    join(rank, endpoint);
    for (const size_t size : {size_t{8}, kMiB}) {
      const Bytes out(size, rank.index);
      Request sent;
      endpoint.send(0, out.data(), size, rank.index, sent);
      for (unsigned seen = 0; rank.index == 0 && seen != 7;) {
        Bytes in(size, 9);
        Request request;
        endpoint.receive(FI_ADDR_UNSPEC, in.data(), size, 0, request, 3);
        endpoint.wait(request);
        CHECK(in.has(request.entry.tag) && (seen & 1U << request.entry.tag) == 0);
        seen |= 1U << request.entry.tag;
      }
      endpoint.wait(sent);
      rank.barrier();
    }
    if (rank.index == 0) {
      CHECK(is_remote_path(endpoint.path(1).path) &&
            std::string(endpoint.path(2).reason).starts_with("same node"));
      CHECK_EQ(path_counter(endpoint, on_tcp() ? "direct_bytes" : "rdma_read_bytes"), kMiB);
      CHECK_EQ(endpoint.counter("shm_eager_bytes"), 24);
    }
    rank.barrier();
  });
}

TEST_IN(kAll, threads_share_an_endpoint) {
  Options options;
  options.adjust_hints = [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; };
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    // Each thread counts its own completions, whichever thread reads them.
    const auto talk = [&](uint64_t tag, std::atomic<unsigned>& completed, std::atomic<bool>& good) {
      const auto poll = [&] {
        fi_cq_tagged_entry entry;
        if (fi_cq_read(endpoint.queue(), &entry, 1) == 1)
          ++*static_cast<std::atomic<unsigned>*>(entry.op_context);
      };
      for (unsigned round = 0; round < large(300, 15); ++round) {
        const size_t size = size_t{8} << round % 15;
        const Bytes out(size, tag + round);
        Bytes in(size, 0);
        check(
            fi_trecv(endpoint.get(), in.data(), size, nullptr, 1 - rank.index, tag, 0, &completed),
            "fi_trecv");
        check(fi_tsend(endpoint.get(), out.data(), size, nullptr, 1 - rank.index, tag, &completed),
              "fi_tsend");
        for (Patience patience("a thread's messages"); completed < 2 * (round + 1);
             patience.spend())
          poll();
        if (!in.has(tag + round)) good = false;
      }
    };
    std::atomic<unsigned> completed[4] = {};
    std::atomic<bool> good = true;
    {
      std::vector<std::jthread> threads;
      for (uint64_t tag = 0; tag < 4; ++tag)
        threads.emplace_back([&, tag] { talk(tag, completed[tag], good); });
    }
    CHECK(good.load());
  });
}

namespace {

// Only the pieces around each multiple of 2 GiB have pages and a pattern of their own. The source's
// others stay untouched, and the sink's are one piece many times. KEEL_TEST_ALL=1 makes all real.
class Beyond4Gib : public HugeBuffer {
 public:
  explicit Beyond4Gib(bool is_sink) : HugeBuffer((size_t{4} << 30) + 1) {
    const int file = memfd_create("piece", 0);
    CHECK(ftruncate(file, kPiece) == 0);
    for (size_t at = 0; at < size && is_sink; at += kPiece)
      if (!is_real(at))
        CHECK(mmap(data + at, kPiece, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                   file, 0) != MAP_FAILED);
    close(file);
  }

  void fill(uint64_t seed) const {
    for (size_t at = 0; at < size; at += kPiece)
      if (is_real(at)) fill_pattern(data + at, std::min(kPiece, size - at), seed + at);
  }
  void expect(uint64_t seed) const {
    for (size_t at = 0; at < size; at += kPiece)
      CHECK(is_real(at) ? has_pattern(data + at, std::min(kPiece, size - at), seed + at)
                        : data[at] == std::byte{0});
  }

 private:
  static constexpr size_t kPiece = 4 * kMiB;
  static bool is_real(size_t at) {
    return (at + kPiece) % (size_t{2} << 30) < at_scale(2 * kPiece, SIZE_MAX);
  }
};

}  // namespace

TEST_IN(kLong | kTcp, a_message_and_an_rma_beyond_4_gib_are_exact) {
  for (const char* single_copy : {"on", "off"}) {
    if (on_tcp() && single_copy == std::string("off")) return;
    run_pair_with("FI_KEEL_SINGLE_COPY", single_copy, [&](Rank& rank, Endpoint& endpoint) {
      constexpr size_t kSize = (size_t{4} << 30) + 1;
      const Beyond4Gib buffer(rank.index == 1);
      Window own{};
      const auto region =
          endpoint.open_region(buffer.data, kSize, FI_REMOTE_READ | FI_REMOTE_WRITE, own);
      const Window theirs = rank.gather(own)[1 - rank.index];
      for (uint64_t round = 1; round <= 3; ++round) {
        Request request;
        if (rank.index == 0) buffer.fill(round);
        rank.barrier();
        if (round == 1)
          rank.index == 0 ? endpoint.send(1, buffer.data, kSize, 0, request)
                          : endpoint.receive(0, buffer.data, kSize, 0, request);
        if (round == 2 && rank.index == 0) endpoint.write(1, buffer.data, kSize, theirs, request);
        if (round == 3 && rank.index == 1) endpoint.read(0, buffer.data, kSize, theirs, request);
        if (round == 1 || round == rank.index + 2)
          CHECK(endpoint.outcome(request) == 0 && request.entry.len == kSize);
        rank.barrier();
        if (rank.index == 1) buffer.expect(round);
      }
      const bool direct = endpoint.path(1 - rank.index).path == FI_KEEL_PATH_SINGLE_COPY;
      // Over TCP, the side that starts a copy counts it.
      if (on_tcp()) return CHECK_THAT(rank.gather(direct_bytes(endpoint))[1], >=, kSize);
      CHECK_THAT(endpoint.counter(direct ? "shm_single_copy_bytes" : "shm_pipelined_bytes"), >=,
                 kSize);
    });
  }
}

// Puts and gets that the device serves alone, and memory that the application has registered.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr size_t kPinnedSize = 128 * kKiB;
constexpr int kByOffset = FI_MR_ALLOCATED | FI_MR_PROV_KEY;
constexpr uint64_t kLocalAccess = FI_SEND | FI_RECV | FI_READ | FI_WRITE;

uint64_t work_requests(const Endpoint& endpoint) { return endpoint.counter("verbs_work_requests"); }

void put_and_get(Endpoint& endpoint, fi_addr_t peer, Window window, size_t size, uint64_t seed) {
  Bytes bytes(size, seed);
  Request request;
  endpoint.write(peer, bytes.data(), size, window, request);
  endpoint.wait(request);
  fill_pattern(bytes.data(), size, 0);
  endpoint.read(peer, bytes.data(), size, window, request);
  endpoint.wait(request);
  CHECK(bytes.has(seed));
}

std::byte* map_as(size_t size, int flags, int fd = -1) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
  CHECK(data != MAP_FAILED);
  return static_cast<std::byte*>(data);
}

}  // namespace

TEST_IN(kVerbs, a_put_and_a_get_are_one_work_request_each_at_a_stopped_target) {
  // Outside the VM, soft RoCE may have the usual MTU, and then reads less at once.
  const size_t most = std::getenv("KEEL_TEST_DISPOSABLE") != nullptr ? kMiB : 256 * kKiB;
  for (const int mode : {kByOffset, kByOffset | FI_MR_VIRT_ADDR}) {
    run(2, with_mr_mode(mode), [&](Rank& rank, Endpoint& endpoint) {
      CHECK_EQ(endpoint.info().domain_attr->mr_mode, mode);
      greet(endpoint, 1 - rank.index);
      const Shared shared(rank, endpoint, most + 3, 0);
      if (rank.index == 0) {
        while_stopped(rank, 1, [&] {
          // Inline, through a buffer of keel's, and from the cache.
          uint64_t expected = 0;
          for (const size_t size : {size_t{8}, 10 * kKiB, most}) {
            const uint64_t packets = endpoint.counter("verbs_sends");
            put_and_get(endpoint, 1, shared.at(1, 3), size, size);
            CHECK_EQ(endpoint.counter("verbs_rma_requests"), expected += 2);
            CHECK_EQ(endpoint.counter("verbs_sends"), packets);
          }
        });
      }
      rank.barrier();
      if (rank.index == 1)
        CHECK(has_pattern(&shared.bytes[3], most, most) && has_pattern(shared.bytes.data(), 3, 0));
    });
  }
}

TEST_IN(kVerbs, a_refused_put_loses_no_other_operation_in_either_direction) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kCount = 100;
    const fi_addr_t peer = 1 - rank.index;
    const Shared shared(rank, endpoint, kCount * 8, 0);
    const Bytes bytes(kCount * 8, 1);
    const auto is_bad = [&](size_t i) { return i % 40 == 5 + 10 * rank.index; };
    std::vector<Request> requests(kCount);
    std::vector<Request> refused(kCount);
    for (size_t i = 0; i < kCount; ++i) {
      if (is_bad(i)) endpoint.write(peer, bytes.data(), 8, shared.at(peer, kCount * 8), refused[i]);
      if (i % 2 == 0) {
        endpoint.write(peer, &bytes[8 * i], 8, shared.at(peer, 8 * i), requests[i]);
      } else {
        const Window window = shared.at(peer, 8 * i);
        endpoint.retry("fi_inject_write", [&] {
          return fi_inject_write(endpoint.get(), Bytes(8 * i + 8, 1).data() + 8 * i, 8, peer,
                                 window.address, window.key);
        });
      }
      endpoint.inject(peer, &i, sizeof i, 0);
    }
    for (size_t i = 0, number = 0; i < kCount; ++i) {
      endpoint.receive_now(peer, &number, sizeof number);
      CHECK_EQ(number, i);
      if (i % 2 == 0) endpoint.wait(requests[i]);
      if (is_bad(i)) CHECK_EQ(endpoint.outcome(refused[i]), FI_EACCES);
    }
    Request fence;
    send_with(endpoint, peer, nullptr, 0, 1, fence, FI_FENCE);
    endpoint.receive_now(peer, nullptr, 0, 1);
    CHECK(shared.bytes.has(1) && endpoint.counter("verbs_rma_redone") >= 3);
    endpoint.wait(fence);
    rank.barrier();
    // The first RMA behind a fence may need its target.
    if (rank.index == 0) put_and_get(endpoint, 1, shared.at(1), 8, 3);
    rank.barrier();
    if (rank.index == 0)
      while_stopped(rank, 1, [&] { put_and_get(endpoint, 1, shared.at(1), 8, 2); });
    rank.barrier();
  });
}

TEST_IN(kVerbs, nothing_lands_in_a_region_once_it_has_closed) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Shared shared(rank, endpoint, kPinnedSize, 0);
    if (rank.index == 1) {
      rank.await(0, 1);
      shared.region.reset();
      fill_pattern(shared.bytes.data(), kPinnedSize, 2);
      rank.await(0, 2);
      return CHECK(shared.bytes.has(2) && endpoint.counter("mr_region_bytes") == 0);
    }
    const Bytes bytes(kPinnedSize, 1);
    Request request;
    for (Patience patience("a refusal"); request.error == 0;
         patience.check_clock(), rank.reach(1)) {
      endpoint.write(1, bytes.data(), kPinnedSize, shared.at(1), request);
      endpoint.outcome(request);
    }
    CHECK(request.error == FI_EKEYREJECTED && endpoint.counter("verbs_rma_redone") == 1);
    rank.reach(2);
  });
}

TEST_IN(kVerbs, registered_memory_of_any_kind_is_neither_copied_nor_registered_again) {
  // Only a throw-away machine is sure to have huge pages.
  const bool has_huge_pages = std::getenv("KEEL_TEST_DISPOSABLE") != nullptr &&
                              read_file("/proc/sys/vm/nr_hugepages") != "0\n";
  for (const char* entries : {"100", "0"}) {
    run_pair_with("FI_MR_CACHE_MAX_COUNT", entries, [&](Rank& rank, Endpoint& endpoint) {
      const fi_addr_t peer = 1 - rank.index;
      const int file = memfd_create("file", 0);
      CHECK(ftruncate(file, kPinnedSize) == 0);
      std::vector<std::byte*> kinds{map_as(kPinnedSize, MAP_PRIVATE | MAP_ANONYMOUS),
                                    map_as(kPinnedSize, MAP_SHARED | MAP_ANONYMOUS),
                                    map_as(kPinnedSize, MAP_SHARED, file),
                                    map_as(kPinnedSize, MAP_PRIVATE, file)};
      if (has_huge_pages)
        kinds.push_back(map_as(2 * kMiB, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB));
      uint64_t seed = 0;
      for (std::byte* data : kinds) {
        Window window{};
        const auto region = endpoint.open_region(
            data, kPinnedSize,
            kLocalAccess | (rank.index == 1 ? FI_REMOTE_READ | FI_REMOTE_WRITE : 0), window);
        const uint64_t pinned = endpoint.counter("mr_region_bytes");
        window = rank.gather(window)[1];
        void* desc = fi_mr_desc(region.get());
        Request request;
        // Each way as a message, then as a put, a put with data and a get. The size is one that
        // would be eager without the cache.
        constexpr size_t kPart = 32 * kKiB;
        for (size_t step = 0; step < 5; ++step) {
          const bool has_bytes = rank.index == (step == 1 || step == 4 ? 1 : 0);
          fill_pattern(data, kPart, ++seed + (has_bytes ? 0 : 100));
          rank.barrier();
          request.done = true;
          if (step < 2) {
            has_bytes ? endpoint.send(peer, data, kPart, 0, request, desc)
                      : endpoint.receive(peer, data, kPart, 0, request, 0, desc);
          } else if (rank.index == 0 && step == 3) {
            endpoint.start("fi_writedata", request, [&] {
              return fi_writedata(endpoint.get(), data, kPart, desc, 1, 1, window.address,
                                  window.key, &request);
            });
          } else if (rank.index == 0) {
            has_bytes ? endpoint.write(1, data, kPart, window, request, desc)
                      : endpoint.read(1, data, kPart, window, request, desc);
          }
          endpoint.wait(request);
          rank.barrier();
          CHECK(has_pattern(data, kPart, seed));
        }
        CHECK_EQ(endpoint.counter("mr_region_bytes"), pinned);
        const bool one_key_serves = rank.index == 1 || Grant(endpoint, peer).has_windows;
        CHECK_EQ(pinned, (one_key_serves ? 1 : 2) * kPinnedSize);
      }
      for (const char* name :
           {"mr_misses", "mr_refusals", "verbs_eager_bytes", "verbs_pipelined_bytes"})
        CHECK_EQ(name + std::to_string(endpoint.counter(name)), name + std::string("0"));
    });
  }
}

// As in an MPI that closes its regions some time after their memory has been freed.
TEST_IN(kVerbs, a_region_is_used_only_by_a_call_that_names_it) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer buffer(2 * kPinnedSize);
    Window window{};
    const auto region =
        endpoint.open_region(buffer.data, kPinnedSize, rank.index == 0 ? FI_SEND : FI_RECV, window);
    CHECK(endpoint.counter("mr_region_bytes") == kPinnedSize &&
          madvise(buffer.data, kPinnedSize, MADV_DONTNEED) == 0);
    uint64_t seed = 0;
    // No desc, one that means nothing, and one whose region is too short.
    for (void* desc : {static_cast<void*>(nullptr), static_cast<void*>(buffer.data + 1),
                       fi_mr_desc(region.get())}) {
      const size_t size = desc == fi_mr_desc(region.get()) ? 2 * kPinnedSize : kPinnedSize;
      fill_pattern(buffer.data, size, ++seed + 100 * rank.index);
      Request request;
      rank.index == 0 ? endpoint.send(1, buffer.data, size, 0, request, desc)
                      : endpoint.receive(0, buffer.data, size, 0, request, 0, desc);
      endpoint.wait(request);
      CHECK(has_pattern(buffer.data, size, seed));
    }
    CHECK(endpoint.counter("mr_misses") == 2 && endpoint.counter("mr_hits") == 1);
  });
}

TEST_IN(kVerbs, a_region_may_close_under_a_send_that_names_it) {
  for (const uint64_t remote_access : {uint64_t{0}, uint64_t{FI_REMOTE_READ}}) {
    run_pair([&](Rank& rank, Endpoint& endpoint) {
      Bytes bytes(kPinnedSize, rank.index);
      greet(endpoint, 1 - rank.index);
      if (rank.index == 1) {
        rank.await(0, 1);
        endpoint.receive_now(0, bytes.data(), kPinnedSize);
        return CHECK(bytes.has(0));
      }
      Window window{};
      auto region =
          endpoint.open_region(bytes.data(), kPinnedSize, FI_SEND | remote_access, window);
      Request request;
      endpoint.send(1, bytes.data(), kPinnedSize, 0, request, fi_mr_desc(region.get()));
      // A key has to end with its region, so then the close waits for the send.
      if (remote_access != 0) rank.reach(1);
      region.reset();
      CHECK_EQ(endpoint.counter("mr_region_bytes") == 0, remote_access != 0);
      rank.reach(1);
      endpoint.wait(request);
      CHECK(endpoint.counter("mr_region_bytes") == 0 && endpoint.counter("mr_misses") == 0);
    });
  }
}

TEST_IN(kVerbs, a_cached_rendezvous_takes_three_work_requests_and_a_servers_window_a_fourth) {
  const Setting no_nudges = no_async_progress();
  for (const auto& kind : {std::pair(false, true), {true, true}, {true, false}}) {
    run(2, kind.first ? serving() : Options(), [&](Rank& rank, Endpoint& endpoint) {
      const auto [is_server, is_writable] = kind;
      const HugeBuffer buffer(32 * kKiB);
      fill_pattern(buffer.data, buffer.size, rank.index);
      // No window can be bound to read-only memory.
      if (rank.index == 0 && !is_writable)
        CHECK(mprotect(buffer.data, buffer.size, PROT_READ) == 0);
      greet(endpoint, 1 - rank.index);
      // The least of several, since a probe of the peer or a signal may add one now and then.
      uint64_t least = UINT64_MAX;
      for (int round = 0; round < 5; ++round) {
        const uint64_t before = work_requests(endpoint);
        rank.index == 0 ? endpoint.send_now(1, buffer.data, buffer.size)
                        : endpoint.receive_now(0, buffer.data, buffer.size);
        const std::vector<uint64_t> both = rank.gather(work_requests(endpoint) - before);
        least = std::min(least, both[0] + both[1]);
      }
      const bool has_window = rank.gather(endpoint.counter("verbs_window_binds"))[0] != 0;
      CHECK(has_pattern(buffer.data, buffer.size, 0) &&
            has_window ==
                (is_server && is_writable && Grant(endpoint, 1 - rank.index).has_windows));
      CHECK_EQ(least, has_window ? 4 : 3);
    });
  }
}

// Without memory windows, neither region's own key grants the access that its transfer needs.
TEST_IN(kVerbs, registered_memory_is_used_directly_whatever_its_key_grants) {
  run_pair_with("FI_MR_CACHE_MAX_COUNT", "0", [](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kSize = 32 * kKiB;
    Bytes bytes(kSize, rank.index);
    Window window{};
    const auto region = endpoint.open_region(
        bytes.data(), kSize, kLocalAccess | (rank.index == 0 ? FI_REMOTE_WRITE : FI_REMOTE_READ),
        window);
    window = rank.gather(window)[0];
    void* desc = fi_mr_desc(region.get());
    Request request;
    const uint64_t pinned = endpoint.counter("mr_region_bytes");
    for (int time = 0; time < 3; ++time) {
      rank.index == 0 ? endpoint.send(1, bytes.data(), kSize, 0, request, desc)
                      : endpoint.receive(0, bytes.data(), kSize, 0, request, 0, desc);
      endpoint.wait(request);
      CHECK_EQ(endpoint.counter("mr_region_bytes"), pinned);
    }
    CHECK(bytes.has(0) &&
          endpoint.counter("verbs_pipelined_bytes") + endpoint.counter("mr_refusals") == 0);
    if (rank.index == 1) endpoint.read(0, bytes.data(), kSize, window, request, desc);
    if (rank.index == 1) CHECK_EQ(endpoint.outcome(request), FI_EACCES);
    if (rank.index == 1) CHECK_EQ(endpoint.counter("mr_refusals"), 0);
    rank.barrier();
  });
}

// The region has no key, so its target's process writes what is got.
TEST_IN(kVerbs, a_get_through_its_targets_process_registers_nothing) {
  run(2, with_mr_mode(FI_MR_ALLOCATED), [](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kSize = 32 * kKiB;
    const Shared shared(rank, endpoint, kSize, 1);
    const uint64_t before = endpoint.counter("mr_region_bytes");
    for (const uint64_t access : {uint64_t{FI_READ}, kLocalAccess}) {
      const HugeBuffer bytes(kSize);
      Window window{};
      const auto region = endpoint.open_region(bytes.data, kSize, access, window);
      const uint64_t pinned = endpoint.counter("mr_region_bytes");
      Request request;
      endpoint.read(1 - rank.index, bytes.data, kSize, shared.at(1 - rank.index), request,
                    fi_mr_desc(region.get()));
      endpoint.wait(request);
      CHECK(has_pattern(bytes.data, kSize, 1) && endpoint.counter("mr_region_bytes") == pinned);
      CHECK(access != FI_READ || pinned == before + kSize);
    }
    rank.barrier();
    CHECK_EQ(endpoint.counter("verbs_rdma_write_bytes"), 2 * kSize);
    CHECK_EQ(endpoint.counter("mr_misses") + endpoint.counter("verbs_rma_requests"), 0);
  });
}

TEST_IN(kVerbs, a_use_that_a_regions_access_does_not_name_registers_it_once_at_most) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer buffer(kPinnedSize);
    Window window{};
    const auto region = endpoint.open_region(buffer.data, kPinnedSize, FI_RECV, window);
    void* desc = fi_mr_desc(region.get());
    for (uint64_t seed = 1; seed <= 2; ++seed) {
      if (rank.index == 0) fill_pattern(buffer.data, kPinnedSize, seed);
      Request request;
      rank.index == 0 ? endpoint.send(1, buffer.data, kPinnedSize, 0, request, desc)
                      : endpoint.receive(0, buffer.data, kPinnedSize, 0, request, 0, desc);
      endpoint.wait(request);
      CHECK(has_pattern(buffer.data, kPinnedSize, seed));
    }
    const bool one_key_serves = rank.index == 1 || Grant(endpoint, 1).has_windows;
    CHECK_EQ(endpoint.counter("mr_region_bytes"), (one_key_serves ? 1 : 2) * kPinnedSize);
    CHECK_EQ(endpoint.counter("mr_misses") + endpoint.counter("verbs_pipelined_bytes"), 0);
  });
}

TEST_IN(kVerbs, before_verbs_is_used_only_a_region_with_a_key_is_pinned) {
  run(1, [](Rank&) {
    unsetenv("FI_KEEL_TRANSPORTS");
    const Endpoint endpoint(with_mr_mode(kByOffset));
    const HugeBuffer buffer(kPinnedSize);
    Window window{};
    const auto local = endpoint.open_region(buffer.data, kPinnedSize, FI_SEND, window);
    CHECK_EQ(endpoint.counter("mr_region_bytes"), 0);
    // Once for its key, and once for our own transfers.
    const auto keyed = endpoint.open_region(buffer.data, kPinnedSize, FI_REMOTE_READ, window);
    CHECK_EQ(endpoint.counter("mr_region_bytes"), 2 * kPinnedSize);
  });
}

TEST_IN(kVerbs, writes_are_counted_even_without_fi_rma_event) {
  for (const bool by_region : {true, false}) {
    run(2, [&](Rank& rank) {
      Owned<fid_cntr> writes;
      Options options;
      options.before_enable = [&](Endpoint& endpoint) {
        writes = open_counter(endpoint);
        if (!by_region)
          check(fi_ep_bind(endpoint.get(), &writes->fid, FI_REMOTE_WRITE), "fi_ep_bind");
      };
      Endpoint endpoint(options);
      join(rank, endpoint);
      greet(endpoint, 1 - rank.index);
      {
        const Shared shared(rank, endpoint, kPinnedSize, 0);
        if (by_region)
          check(fi_mr_bind(shared.region.get(), &writes->fid, FI_REMOTE_WRITE), "fi_mr_bind");
        rank.barrier();
        for (uint64_t round = 1; round <= 3; ++round)
          put_and_get(endpoint, 1 - rank.index, shared.at(1 - rank.index), kPinnedSize, round);
        rank.barrier();
        CHECK(fi_cntr_read(writes.get()) == 3 &&
              endpoint.counter("verbs_rma_requests") == (by_region ? 1 : 0));
      }
      endpoint.close();
      writes.reset();
    });
  }
}

TEST_IN(kVerbs, a_region_that_loses_its_key_to_a_counter_stays_pinned) {
  for (const int mode : {kByOffset, kByOffset | FI_MR_VIRT_ADDR}) {
    run(2, [&](Rank& rank) {
      // It takes more than half of the budget for regions, and the cache would refuse it.
      const size_t size = (mode == kByOffset ? 1536 : 2176) * kKiB;
      std::byte* data = map_as(size, MAP_SHARED | MAP_ANONYMOUS);
      limit_memlock(8 * kMiB);
      Endpoint endpoint(with_mr_mode(mode));
      join(rank, endpoint);
      const fi_addr_t peer = 1 - rank.index;
      greet(endpoint, peer);
      const Owned<fid_cntr> writes = open_counter(endpoint);
      Window window{};
      const auto region = endpoint.open_region(
          data, size, (rank.index == 0 ? FI_SEND : FI_RECV) | FI_REMOTE_READ | FI_REMOTE_WRITE,
          window);
      check(fi_mr_bind(region.get(), &writes->fid, FI_REMOTE_WRITE), "fi_mr_bind");
      fill_pattern(data, kPinnedSize, rank.index);
      Request request;
      void* desc = fi_mr_desc(region.get());
      rank.index == 0 ? endpoint.send(1, data, kPinnedSize, 0, request, desc)
                      : endpoint.receive(0, data, kPinnedSize, 0, request, 0, desc);
      endpoint.wait(request);
      CHECK(has_pattern(data, kPinnedSize, 0));
      CHECK_EQ(endpoint.counter("mr_refusals") + endpoint.counter("verbs_pipelined_bytes"), 0);
      put_and_get(endpoint, peer, rank.gather(window)[peer], 8, 1);
      rank.barrier();
      CHECK_EQ(fi_cntr_read(writes.get()), 1);
    });
  }
}

TEST_IN(kVerbs, a_region_beyond_the_memlock_limit_is_served_by_its_process) {
  run(2, [](Rank& rank) {
    limit_memlock(8 * kMiB);
    Endpoint endpoint;
    join(rank, endpoint);
    const Shared fitting(rank, endpoint, 3 * kMiB, 0);
    const Shared beyond(rank, endpoint, 3 * kMiB, 0);
    const fi_addr_t peer = 1 - rank.index;
    put_and_get(endpoint, peer, beyond.at(peer), kPinnedSize, 1);
    CHECK_EQ(endpoint.counter("verbs_rma_requests"), 0);
    put_and_get(endpoint, peer, fitting.at(peer), kPinnedSize, 2);
    CHECK_EQ(endpoint.counter("verbs_rma_requests"), 2);
    rank.barrier();
  });
}

TEST_IN(kVerbs, a_link_beyond_the_first_few_gets_its_queue_pairs_at_first_use) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 8, 0);
    std::vector<Endpoint> others;
    others.reserve(17);
    for (size_t i = 0; i < 17; ++i) {
      const Name name = rank.index == 1 ? others.emplace_back(endpoint, Options()).name() : Name();
      const Name theirs = rank.gather(name)[1];
      // Each target is served by its thread alone.
      if (rank.index == 0) put_and_get(endpoint, endpoint.insert(theirs), shared.at(1), 8, i);
    }
    if (rank.index == 0) CHECK_EQ(endpoint.counter("verbs_rma_requests"), 2 * 17);
    rank.barrier();
  });
}

// How a verbs peer gets at the buffer of a large transfer.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kImitated, no_registration_stays_writable_and_none_readable_once_strangers_may_come) {
  const Setting device("KEEL_TEST_NIC", "mlx5");
  run(2, with_mr_mode(FI_MR_ALLOCATED), [](Rank& rank, Endpoint& endpoint) {
    constexpr size_t kSize = 64 * kKiB;
    const size_t peer = 1 - rank.index;
    const HugeBuffer cached(kSize);
    const HugeBuffer pinned(kSize);
    Window window{};
    const auto region = endpoint.open_region(pinned.data, kSize, FI_SEND | FI_RECV, window);
    const Shared shared(rank, endpoint, kSize, 1);
    const auto use_both = [&](uint64_t seed) {
      pass(rank, endpoint, cached.data, kSize, seed);
      Request request;
      void* desc = fi_mr_desc(region.get());
      rank.index == 0 ? endpoint.send(1, pinned.data, kSize, 0, request, desc)
                      : endpoint.receive(0, pinned.data, kSize, 0, request, 0, desc);
      endpoint.wait(request);
      rank.barrier();
    };
    use_both(1);
    CHECK(endpoint.counter("verbs_window_binds") == 0 && nic.readable_registrations == 2);
    Request request;
    endpoint.read(peer, cached.data, kSize, shared.at(peer), request);
    endpoint.wait(request);
    rank.barrier();
    CHECK(endpoint.counter("verbs_window_binds") == 1 && nic.writable_registrations == 0);

    fi_info* info = nullptr;
    check(fi_getinfo(api_version(), nullptr, free_service().c_str(), FI_SOURCE,
                     make_hints({}).get(), &info),
          "fi_getinfo");
    const Owned<fi_info> service(info);
    fid_ep* opened = nullptr;
    check(fi_endpoint(endpoint.domain(), info, &opened, nullptr), "fi_endpoint");
    const Owned<fid_ep> server(opened);
    CHECK_EQ(nic.readable_registrations.load(), 0);
    use_both(2);
    CHECK_EQ(endpoint.counter("verbs_window_binds"), rank.index == 0 ? 3 : 1);
    CHECK_EQ(nic.readable_registrations.load(), 0);
  });
}

TEST_IN(kImitated, memory_that_the_cache_cannot_keep_is_registered_for_a_large_transfer) {
  struct Case {
    const char* device;
    int flags;
    bool denies_userfaultfd = false;
    size_t size = 16 * kMiB;
  };
  for (const Case& each : {Case{"mlx5", MAP_SHARED | MAP_ANONYMOUS},
                           {"hfi1", MAP_PRIVATE},
                           {"mlx5", MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, false, 4 * kMiB},
                           {"mlx5", MAP_PRIVATE | MAP_ANONYMOUS, true}}) {
    const Setting device("KEEL_TEST_NIC", each.device);
    run(2, [&](Rank& rank) {
      if (each.denies_userfaultfd) deny_calls({SYS_userfaultfd});
      Endpoint endpoint;
      join(rank, endpoint);
      const int file = memfd_create("test", 0);
      CHECK(ftruncate(file, each.size) == 0);
      void* data = mmap(nullptr, each.size, PROT_READ | PROT_WRITE, each.flags, file, 0);
      CHECK(data != MAP_FAILED);
      pass(rank, endpoint, data, each.size, 1);
      CHECK(endpoint.counter("verbs_pipelined_bytes") == 0 && endpoint.counter("mr_uncached") == 1);
      CHECK_EQ(endpoint.counter("verbs_rdma_read_bytes"), rank.index * each.size);
      rank.wait_until("the registration to end",
                      [&] { return endpoint.counter("mr_region_bytes") == 0; });
      CHECK(nic.readable_registrations == 0 && endpoint.counter("mr_entries") == 0);
      rank.barrier();
      pass(rank, endpoint, data, kMiB, 2);
      CHECK(endpoint.counter("verbs_pipelined_bytes") == kMiB &&
            endpoint.counter("mr_uncached") == 1);
      rank.barrier();
    });
  }
}

// The peer is stopped, so the nudge comes in the end. Only how soon is checked.
TEST_IN(kImitated, a_peer_is_not_nudged_before_its_device_can_have_read_the_message) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer buffer(16 * kMiB);
    pass(rank, endpoint, buffer.data, buffer.size, 1);
    rank.barrier();
    if (rank.index == 1) return rank.await(0, 1), pass(rank, endpoint, buffer.data, buffer.size, 1);
    Request request;
    while_stopped(rank, 1, [&] {
      poll_for(endpoint, std::chrono::milliseconds(50));
      const uint64_t before = endpoint.counter("nudges_sent");
      const auto start = Clock::now();
      endpoint.send(1, buffer.data, buffer.size, 0, request);
      for (Patience patience("a nudge"); endpoint.counter("nudges_sent") == before;
           patience.check_clock())
        endpoint.poll();
      const std::chrono::duration<double> waited = Clock::now() - start;
      CHECK_THAT(waited.count() * static_cast<double>(endpoint.info().nic->link_attr->speed), >=,
                 8.0 * static_cast<double>(buffer.size));
    });
    rank.reach(1);
    endpoint.wait(request);
  });
}

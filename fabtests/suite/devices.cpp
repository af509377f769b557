// What keel takes from a device, which device it takes, and what it lets the device pin.
#include <sys/wait.h>
#include <unistd.h>

#include "fabtests/harness/allocator.h"
#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr size_t kSlice = 32 * kKiB;

}  // namespace

TEST_IN(kImitated, a_link_takes_what_its_device_grants) {
  for (const auto& [name, grant] :
       {std::pair("mlx5", "216 bytes inline, memory windows, a shared"),
        {"hfi1", " 0 bytes inline, no memory windows, a shared"},
        {"e810", "96 bytes inline, no memory windows, its own"},
        {"bnxt_re", "96 bytes inline, no memory windows, a shared"},
        {"mana", "a wake-up for any message, 0 bytes inline, no memory windows, its own"},
        {"tiny", " 0 bytes inline, memory windows, a shared"}}) {
    run_pair_with("KEEL_TEST_NIC", name, [expected = grant](Rank& rank, Endpoint& endpoint) {
      exercise(endpoint, 1 - rank.index, 100 * kKiB);
      CHECK_HAS(endpoint.path(1 - rank.index).reason, expected);
      CHECK(direct_bytes(endpoint) > 0 && endpoint.counter("verbs_rma_requests") > 0);
    });
  }
}

TEST_IN(kImitated, a_rank_that_computes_is_woken_on_a_device_that_cannot_tell_nudges_apart) {
  run_pair_with("KEEL_TEST_NIC", "mana", [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 8, 0);
    greet(endpoint, 1 - rank.index);
    // The device has refused one arming: keel's test of whether it can wake for nudges alone.
    CHECK_EQ(nic.refused_arms.load(), 1);
    rank.barrier();
    if (rank.index == 1) return while_computing(rank, [&] { rank.reach(1), rank.await(0, 1); });
    rank.await(1, 1);
    for (uint64_t count = 0, fetched = 0; count < 3; ++count) {
      poll_for(endpoint, std::chrono::milliseconds(100));
      const uint64_t one = 1;
      Request request;
      endpoint.fetch_add(1, one, fetched, shared.at(1), request);
      endpoint.wait(request);
      CHECK_EQ(fetched, pattern_word(0, 0) + count);
    }
    rank.reach(1);
  });
}

TEST_IN(kImitated, two_equal_devices_are_shared_out_and_fi_info_says_which) {
  run(2, [](Rank& rank) {
    unsetenv("FI_KEEL_IFACE");
    setenv("SLURM_LOCALID", std::to_string(rank.index).c_str(), 1);
    Endpoint endpoint;
    join(rank, endpoint);
    exercise(endpoint, 1 - rank.index, 64 * kKiB);
    const std::string device = "rxe" + std::to_string(rank.index);
    CHECK_HAS(endpoint.path(1 - rank.index).reason, "through " + device);

    const Owned<fi_info> copy(fi_dupinfo(&endpoint.info()));
    const fid_nic& found = *copy->nic;
    CHECK_EQ(found.device_attr->name, device);
    CHECK(found.link_attr->state == FI_LINK_UP && found.link_attr->speed >= 1000000000 &&
          found.link_attr->mtu == 4096);
    CHECK_EQ(found.bus_attr->bus_type, FI_BUS_UNKNOWN);
    CHECK_HAS(fi_tostr(copy.get(), FI_TYPE_INFO), "    nic:\n        name: " + device);
    rank.barrier();
  });
}

TEST_IN(kImitated, only_the_applications_regions_keep_strict_pcie_ordering) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    const int buffers = nic.relaxed_registrations;
    Bytes bytes(kSlice, 0);
    pass(rank, endpoint, bytes.data(), kSlice, 1);
    CHECK(buffers > 0 && nic.relaxed_registrations == buffers + 1 && nic.strict_registrations == 0);
    const Shared shared(rank, endpoint, kSlice, 0);
    CHECK(nic.relaxed_registrations == buffers + 1 && nic.strict_registrations > 0);
  });
}

TEST_IN(kImitated, nothing_of_the_applications_is_pinned_where_fork_would_move_it) {
  run(2, [](Rank& rank) {
    nic.fork_moves_pages = true;
    Endpoint endpoint;
    join(rank, endpoint);
    Shared shared(rank, endpoint, 300 * kKiB, 1);
    const pid_t child = fork();
    if (child == 0) _exit(shared.bytes.has(1) ? 0 : 1);
    exercise(endpoint, 1 - rank.index, 300 * kKiB);
    int status = -1;
    rank.wait_until("the child", [&] { return waitpid(child, &status, WNOHANG) == child; });
    CHECK(status == 0 && direct_bytes(endpoint) == 0);
    CHECK(endpoint.counter("mr_region_bytes") == 0 && endpoint.counter("mr_misses") == 0);
    OwnMonitor monitor;
    CHECK_EQ(fi_import_fid(&endpoint.domain()->fid, &monitor.hooks.fid, 0), -FI_ENOSYS);
    fi_keel_cache_trial trial{sizeof trial, 1, 1, 0, 0, {}};
    check(endpoint.domain_extension().try_cache(endpoint.domain(), &trial), "try_cache");
    CHECK_HAS(trial.status, "RDMAV_FORK_SAFE=1");
    rank.barrier();
  });
}

// Without windows, a sender's key would open the whole array to its peer.
TEST_IN(kImitated,
        slices_of_an_array_share_a_registration_and_a_key_covers_only_those_that_were_sent) {
  constexpr size_t kSlices = 48;
  for (const char* name : {"mlx5", "hfi1"}) {
    run_pair_with("KEEL_TEST_NIC", name, [=](Rank& rank, Endpoint& endpoint) {
      const HugeBuffer array(kSlices * kSlice);
      for (size_t i = 0; i < kSlices; ++i) pass(rank, endpoint, array.data + i * kSlice, kSlice, i);
      CHECK_THAT(endpoint.counter("mr_entries"), <=, 8);
      if (rank.index == 0 && name[0] == 'm')
        CHECK_THAT(endpoint.counter("verbs_window_binds"), >=, kSlices - 18);
      if (rank.index == 1 || name[0] != 'h')
        return CHECK_THAT(endpoint.counter("mr_misses"), <=, 18);
      CHECK(endpoint.counter("mr_misses") == kSlices &&
            endpoint.counter("mr_bytes") == kSlices * kSlice);
    });
  }
}

TEST_IN(kVerbs, messages_go_while_the_allocator_discards_a_page_of_their_mapping_in_every_call) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer heap(3 * kSlice);
    discard_on_every_allocation(heap.data + 2 * kSlice);
    for (uint64_t round = 0; round < 10; ++round) {
      const Bytes other(100, round);
      pass(rank, endpoint, heap.data + round % 2 * kSlice, kSlice, round);
    }
    discard_on_every_allocation(nullptr);
    CHECK(discards_by_allocator() >= 20 && endpoint.counter("mr_hits") > 0);
  });
}

// What is particular to verbs: work requests, the registration cache and its budget.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr size_t kSize = 128 * kKiB;

void expect_cache(Endpoint& endpoint, uint64_t misses, uint64_t hits) {
  CHECK_EQ(endpoint.counter("mr_misses"), misses);
  CHECK_EQ(endpoint.counter("mr_hits"), hits);
}

// Rank 0 makes no call after its chain until the first of it has arrived.
void try_chain(size_t length, bool fits) {
  // The thread would post what is held back, whenever it stepped in.
  const Setting counted = no_async_progress();
  run_pair([&](Rank& rank, Endpoint& endpoint) {
    uint64_t value = 0;
    // A new link has little credit, and gets more as it uses that up.
    constexpr int kWarmUp = 320;
    if (rank.index == 1) {
      for (int i = 0; i <= kWarmUp; ++i) endpoint.receive_now(0, &value, 8);
      endpoint.send_now(0, &value, 8);
      for (size_t i = 0; i < length; ++i) {
        endpoint.receive_now(0, &value, 8);
        CHECK_EQ(value, i);
        rank.reach(1);
      }
      return;
    }
    for (int i = 0; i < kWarmUp; ++i) endpoint.inject(1, &value, 8, 0);
    // This completion frees the whole send queue, and the answer brings back all credit.
    Request last;
    send_with(endpoint, 1, &value, 8, 0, last, FI_TRANSMIT_COMPLETE);
    endpoint.wait(last);
    endpoint.receive_now(1, &value, 8);

    std::vector<Request> requests(length);
    std::vector<uint64_t> values(length);
    const uint64_t posts = endpoint.counter("verbs_post_calls");
    const uint64_t sends = endpoint.counter("verbs_sends");
    for (size_t i = 0; i < length; ++i)
      send_with(endpoint, 1, &(values[i] = i), 8, 0, requests[i], i + 1 < length ? FI_MORE : 0);
    CHECK_EQ(endpoint.counter("verbs_sends") - sends == length, fits);
    CHECK_EQ(endpoint.counter("verbs_post_calls"), posts + 1);
    while_computing(rank, [&] { rank.await(1, 1); });
    for (Request& request : requests) endpoint.wait(request);
  });
}

}  // namespace

TEST_IN(kVerbs, a_small_send_is_one_inline_request_and_rarely_signalled) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    uint64_t value = 0;
    if (rank.index == 1) {
      for (int i = 1; i < 320; ++i) endpoint.receive_now(0, &value, 8);
      return;
    }
    for (int i = 1; i < 320; ++i) endpoint.inject(1, &value, 8, 0);
    const bool has_inline = Grant(endpoint, 1).has_inline;
    // One more is the hello, which not every device takes inline.
    CHECK_EQ(endpoint.counter("verbs_sends"), 321);
    CHECK_THAT(endpoint.counter("verbs_inline_sends"), >=, has_inline ? 320 : 0);
    if (!has_inline) CHECK_EQ(endpoint.counter("verbs_inline_sends"), 0);
    if (has_inline) CHECK_THAT(endpoint.counter("verbs_signalled_sends"), <=, 320 / 16);
  });
}

TEST_IN(kVerbs, a_chain_of_sends_with_fi_more_is_one_post) { try_chain(8, true); }

TEST_IN(kVerbs, a_chain_that_outgrows_the_send_queue_is_posted_as_far_as_it_fits) {
  const Setting device("KEEL_TEST_NIC", "tiny");
  try_chain(12, false);
}

TEST_IN(kVerbs, a_reused_buffer_is_registered_once_and_never_copied) {
  for (const bool is_server : {false, true}) {
    run(2, [=](Rank& rank) {
      // Without privilege, and with the memlock limit that most systems give.
      limit_memlock(8 * kMiB);
      Endpoint endpoint(is_server ? serving() : Options());
      join(rank, endpoint);
      Bytes bytes(kSize, 0);
      for (uint64_t round = 0; round < 20; ++round)
        pass(rank, endpoint, bytes.data(), kSize, round);
      expect_cache(endpoint, 1, 19);
      CHECK(endpoint.counter("verbs_pipelined_bytes") == 0 &&
            endpoint.counter("verbs_eager_bytes") == 0);
      // Each transfer of a server's gets a key of its own, for its own bytes.
      const bool binds = is_server && rank.index == 0 && Grant(endpoint, 1).has_windows;
      CHECK_EQ(endpoint.counter("verbs_window_binds"), binds ? 20 : 0);
      rank.barrier();
    });
  }
}

TEST_IN(kVerbs, registering_pins_a_buffer_but_not_a_vast_region) {
  run(1, with_mr_mode(0), [](Rank&, Endpoint& endpoint) {
    for (const size_t size : {kSize, 64 * kMiB}) {
      const HugeBuffer buffer(size);
      Window window{};
      const auto region = endpoint.open_region(buffer.data, size, FI_REMOTE_READ, window);
      CHECK_EQ(endpoint.counter("mr_misses"), 1);
    }
  });
}

TEST_IN(kVerbs, a_transfer_longer_than_the_device_allows_is_split) {
  // The answer to a nudge would be one more post.
  const Setting counted = no_async_progress();
  const Setting device("KEEL_TEST_NIC", "tiny");
  run(2, with_mr_mode(0), [](Rank& rank, Endpoint& endpoint) {
    // Two requests of 32 KiB, and one more.
    const HugeBuffer buffer(64 * kKiB + 1);
    greet(endpoint, 1 - rank.index);
    const uint64_t posts = endpoint.counter("verbs_post_calls");
    pass(rank, endpoint, buffer.data, buffer.size, 1);
    if (rank.index == 1) CHECK_EQ(endpoint.counter("verbs_rdma_read_bytes"), buffer.size);
    if (rank.index == 1) CHECK_EQ(endpoint.counter("verbs_post_calls") - posts, 4);
  });
}

TEST_IN(kVerbs, read_only_memory_is_sent_from_the_cache_and_then_received_into) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer buffer(kSize);
    fill_pattern(buffer.data, kSize, rank.index);
    if (rank.index == 0) CHECK(mprotect(buffer.data, kSize, PROT_READ) == 0);
    for (int round = 0; round < 2; ++round)
      rank.index == 0 ? endpoint.send_now(1, buffer.data, kSize)
                      : endpoint.receive_now(0, buffer.data, kSize);
    CHECK(has_pattern(buffer.data, kSize, 0));
    expect_cache(endpoint, 1, 1);

    CHECK(mprotect(buffer.data, kSize, PROT_READ | PROT_WRITE) == 0);
    if (rank.index == 1) fill_pattern(buffer.data, kSize, 5);
    rank.index == 1 ? endpoint.send_now(0, buffer.data, kSize)
                    : endpoint.receive_now(1, buffer.data, kSize);
    CHECK(has_pattern(buffer.data, kSize, 5));
    // Without windows, a buffer that was only received into has yet to get the peer's right.
    CHECK_EQ(endpoint.counter("mr_misses"),
             rank.index == 0 || !Grant(endpoint, 0).has_windows ? 2 : 1);
  });
}

TEST_IN(kVerbs, discarding_part_of_a_region_spares_a_transfer_from_another_part) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer buffer(2 * kSize);
    pass(rank, endpoint, buffer.data, 2 * kSize, 1);
    if (rank.index == 0) {
      fill_pattern(buffer.data, kSize, 2);
      Request request;
      endpoint.send(1, buffer.data, kSize, 0, request);
      CHECK(madvise(buffer.data + kSize, kSize, MADV_DONTNEED) == 0);
      rank.reach(1);
      endpoint.wait(request);
    } else {
      rank.await(0, 1);
      pass(rank, endpoint, buffer.data, kSize, 2);
    }
    pass(rank, endpoint, buffer.data + kSize, kSize, 3);
    rank.index == 0 ? expect_cache(endpoint, 2, 1) : expect_cache(endpoint, 1, 2);
  });
}

TEST_IN(kVerbs, the_cache_obeys_libfabrics_variables) {
  struct Case {
    const char* name;
    const char* value;
    uint64_t misses;
    uint64_t entries;
  };
  for (const Case& each :
       {Case{"FI_MR_CACHE_MAX_COUNT", "2", 6, 2}, Case{"FI_MR_CACHE_MAX_SIZE", "256 KiB", 6, 2},
        Case{"FI_MR_CACHE_MAX_COUNT", "0", 0, 0}, Case{"FI_MR_CACHE_MONITOR", "disabled", 0, 0},
        Case{"FI_MR_CACHE_MONITOR", "memhooks", 3, 3}}) {
    run_pair_with(each.name, each.value, [&](Rank& rank, Endpoint& endpoint) {
      const HugeBuffer buffer(3 * kSize);
      for (uint64_t round = 0; round < 6; ++round)
        pass(rank, endpoint, buffer.data + round % 3 * kSize, kSize, round);
      CHECK_EQ(endpoint.counter("mr_misses"), each.misses);
      CHECK_EQ(endpoint.counter("mr_entries"), each.entries);
    });
  }
}

TEST_IN(kVerbs, without_userfaultfd_transfers_are_copied_and_the_reason_is_given) {
  run(2, [](Rank& rank) {
    deny_calls({SYS_userfaultfd});
    Endpoint endpoint;
    join(rank, endpoint);
    Bytes bytes(kMiB, 0);
    for (const size_t size : {256 * kKiB, kMiB}) pass(rank, endpoint, bytes.data(), size, size);
    CHECK(endpoint.counter("verbs_eager_bytes") == 256 * kKiB &&
          endpoint.counter("verbs_pipelined_bytes") == kMiB);
    fi_keel_cache_trial trial{sizeof trial, 1, 1, 0, 0, {}};
    check(endpoint.domain_extension().try_cache(endpoint.domain(), &trial), "try_cache");
    CHECK_EQ(trial.works, 0);
    CHECK_HAS(trial.status, "seccomp");
    rank.barrier();
  });
}

TEST_IN(kVerbs, memory_of_another_userfaultfd_is_copied) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const HugeBuffer buffer(kSize);
    const auto fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY));
    uffdio_api api{UFFD_API, 0, 0};
    uffdio_register watch{
        {reinterpret_cast<uintptr_t>(buffer.data), kSize}, UFFDIO_REGISTER_MODE_WP, 0};
    CHECK(ioctl(fd, UFFDIO_API, &api) == 0 && ioctl(fd, UFFDIO_REGISTER, &watch) == 0);
    for (uint64_t round = 0; round < 2; ++round) pass(rank, endpoint, buffer.data, kSize, round);
    expect_cache(endpoint, 0, 0);
    CHECK(endpoint.counter("verbs_pipelined_bytes") == 2 * kSize && is_watched(buffer.data));
    close(fd);
  });
}

TEST_IN(kVerbs, an_applications_own_monitor_drives_the_cache) {
  // What the thread receives is copied, and would not count.
  const Setting counted = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    OwnMonitor monitor;
    check(fi_import_fid(&endpoint.domain()->fid, &monitor.hooks.fid, 0), "fi_import_fid");
    CHECK_EQ(fi_import_fid(&endpoint.domain()->fid, &monitor.hooks.fid, 0), -FI_EBUSY);
    const HugeBuffer buffer(kSize);
    for (uint64_t round = 0; round < 4; ++round) {
      pass(rank, endpoint, buffer.data, kSize, round);
      if (round != 1) continue;
      CHECK(madvise(buffer.data, kSize, MADV_DONTNEED) == 0);
      monitor.hooks.import_ops->notify(&monitor.hooks, buffer.data, kSize);
    }
    expect_cache(endpoint, 2, 2);
    rank.wait_until("the old subscription to end", [&] { return monitor.subscriptions == 1; });
    CHECK(monitor.running == 1 && !is_watched(buffer.data));
    check(fi_close(&monitor.hooks.fid), "fi_close");
    pass(rank, endpoint, buffer.data, kSize, 9);
    CHECK(monitor.running == 0 && is_watched(buffer.data));
  });
}

TEST_IN(kVerbs, a_256_mib_message_arrives_under_a_memlock_limit_of_8_mib) {
  run(2, [](Rank& rank) {
    limit_memlock(8 * kMiB);
    Endpoint endpoint;
    join(rank, endpoint);
    const HugeBuffer buffer(256 * kMiB);
    pass(rank, endpoint, buffer.data, buffer.size, 1);
    CHECK_EQ(endpoint.counter("verbs_pipelined_bytes"), buffer.size);
    rank.barrier();
  });
}

// Each stalled peer takes half of the send buffers that remain, which is none after the sixth.
TEST_IN(kVerbs, stalled_peers_do_not_take_every_send_buffer) {
  const Setting silent = no_async_progress();
  constexpr size_t kStalled = 7;
  constexpr size_t kHealthy = kStalled + 1;
  run(kStalled + 2, [](Rank& rank) {
    limit_memlock(8 * kMiB);
    Endpoint endpoint;
    join(rank, endpoint);
    Bytes bytes(2 * kKiB, 1);
    if (rank.index == 0) {
      std::vector<std::vector<Request>> requests(kStalled, std::vector<Request>(150));
      for (size_t peer = 1; peer <= kStalled; ++peer) {
        greet(endpoint, peer);
        rank.await(peer, 1);
        for (Request& request : requests[peer - 1])
          endpoint.send(peer, bytes.data(), bytes.size(), 0, request);
        poll_for(endpoint, std::chrono::milliseconds(300));
      }
      endpoint.send_now(kHealthy, bytes.data(), bytes.size());
      for (const auto& some : requests) CHECK(!some.back().done);
      rank.reach(1);
      for (auto& some : requests)
        for (Request& request : some) endpoint.wait(request);
    } else if (rank.index == kHealthy) {
      endpoint.receive_now(0, bytes.data(), bytes.size());
    } else {
      greet(endpoint, 0);
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.reach(1);
      rank.await(0, 1);
      rank.while_waiting = polling;
    }
    rank.barrier();
  });
}

TEST_IN(kVerbs | kSleeps, a_memlock_limit_below_the_minimum_is_named) {
  // The figure is for a device with a shared receive queue.
  const Setting device("KEEL_TEST_NIC", "");
  // Each direction waits out a shortage, so the two run side by side.
  run_job(2, [](Rank& job) {
    const size_t sender = job.index;
    run(2, [&](Rank& rank) {
      if (rank.index == 0) limit_memlock(32 * kKiB);
      Endpoint endpoint;
      join(rank, endpoint);
      Request request;
      if (rank.index == sender) {
        endpoint.send(1 - sender, nullptr, 0, 0, request);
        CHECK_EQ(endpoint.outcome(request), FI_ENOMEM);
        CHECK_HAS(request.error_text, sender == 0
                                          ? "the memlock limit is 32768 bytes and verbs needs 99456"
                                          : "check its memlock limit");
      }
      rank.barrier();
    });
  });
}

TEST_IN(kVerbs, a_bad_interface_name_fails_to_open) {
  run(1, [](Rank&) {
    setenv("FI_KEEL_IFACE", "no-such-device", 1);
    CHECK_HAS(thrown_by([] { const Endpoint endpoint; }), "fi_domain: Invalid argument");
  });
}

TEST_IN(kVerbs, a_device_that_goes_unused_gets_one_line) {
  run(3, [](Rank& rank) {
    setenv("FI_KEEL_TRANSPORTS", rank.index == 0 ? "verbs,tcp" : "tcp", 1);
    unsetenv("FI_KEEL_IFACE");
    const CapturedErrors errors;
    Endpoint endpoint;
    join(rank, endpoint);
    for (const size_t other : {1, 2}) {
      if (rank.index != 0 && rank.index != other) continue;
      exercise(endpoint, other - rank.index, 64 * kKiB);
      CHECK_EQ(endpoint.path(other - rank.index).path, FI_KEEL_PATH_TCP);
    }
    if (rank.index == 0) {
      await_line(endpoint, errors, "falling back from verbs to TCP, which is slower");
      CHECK_HAS(errors.text(), "the peer has no RDMA device");
    }
    CHECK_EQ(std::ranges::count(errors.text(), '\n'), rank.index == 0 ? 1 : 0);
    rank.barrier();
  });
}

TEST_IN(kVerbs, a_domains_gauges_forget_an_endpoint_that_has_closed) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const uint64_t pairs = endpoint.counter("verbs_queue_pairs");
    const uint64_t bytes = endpoint.counter("verbs_receive_bytes");
    {
      Endpoint brief(endpoint, {});
      const fi_addr_t peer = brief.insert(rank.gather(brief.name())[1 - rank.index]);
      greet(brief, peer);
      CHECK(endpoint.counter("verbs_queue_pairs") > pairs &&
            endpoint.counter("verbs_receive_bytes") > bytes);
      rank.barrier();
    }
    CHECK_EQ(endpoint.counter("verbs_queue_pairs"), pairs);
    CHECK_EQ(endpoint.counter("verbs_receive_bytes"), bytes);
  });
}

// Rank 0 polls only when rank 1 has just sent it something.
TEST_IN(kVerbs, a_dead_peer_is_noticed_though_no_poll_is_empty) {
  const Setting silent = no_async_progress();
  run(3, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    for (const size_t peer : {1, 2})
      if (rank.index == 0 || rank.index == peer) greet(endpoint, rank.index == 0 ? peer : 0);
    Request request;
    if (rank.index == 0) endpoint.receive(2, nullptr, 0, 0, request);
    rank.barrier();
    if (rank.index == 0) rank.while_waiting = nullptr;
    rank.barrier();
    if (rank.index == 2) rank.kill(2);
    for (uint64_t turn = 1; rank.index == 1 && rank.step_of(0) != UINT64_MAX; ++turn) {
      send_with(endpoint, 0, nullptr, 0, 1, request, FI_TRANSMIT_COMPLETE);
      rank.wait_until("the arrival", [&] { return request.done || rank.step_of(0) == UINT64_MAX; });
      rank.reach(turn);
      rank.await(0, turn);
    }
    if (rank.index == 1) return;
    Patience patience("the failure");
    for (uint64_t turn = 1; !request.done; ++turn, patience.check_clock()) {
      rank.await(1, turn);
      endpoint.poll();
      rank.reach(turn);
    }
    rank.reach(UINT64_MAX);
    CHECK_EQ(request.error, FI_ECONNRESET);
  });
}

TEST_IN(kDisposable, soft_roce_is_not_used_unless_it_is_asked_for) {
  for (const char* iface : {"", "rxe0"}) {
    run(2, [&](Rank& rank) {
      unsetenv("FI_KEEL_TRANSPORTS");
      setenv("FI_KEEL_IFACE", iface, 1);
      // Different users cannot share memory, so the ranks need a network.
      become_user(some_user() + rank.index);
      Endpoint endpoint;
      join(rank, endpoint);
      greet(endpoint, 1 - rank.index);
      CHECK_EQ(endpoint.path(1 - rank.index).path,
               *iface != 0 ? FI_KEEL_PATH_VERBS : FI_KEEL_PATH_TCP);
      if (*iface == 0) CHECK_HAS(endpoint.path(1 - rank.index).reason, "only if asked for");
      rank.barrier();
    });
  }
}

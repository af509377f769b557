// Access to a part of a region that is not mapped is the initiator's error, and harms nobody.
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>

#include "client/map_apart.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr size_t kPartSize = 256 * kKiB;

// Without FI_MR_ALLOCATED, a region's pages may come and go.
Options changeable() { return with_mr_mode(FI_MR_VIRT_ADDR | FI_MR_PROV_KEY); }

std::byte* map(size_t size, int sharing = MAP_PRIVATE) {
  void* data = map_apart(size, sharing | MAP_ANONYMOUS);
  CHECK(data != MAP_FAILED);
  return static_cast<std::byte*>(data);
}

// Returns the errors of a put, a get and an atomic.
std::array<int, 3> try_all(Endpoint& endpoint, Window window, size_t size) {
  Bytes bytes(size, 1);
  Request requests[3];
  uint64_t word = 0;
  endpoint.write(1, bytes.data(), size, window, requests[0]);
  endpoint.outcome(requests[0]);
  endpoint.read(1, bytes.data(), size, window, requests[1]);
  endpoint.fetch_add(1, word, word, {window.address + size - 8, window.key}, requests[2]);
  return {requests[0].error, endpoint.outcome(requests[1]), endpoint.outcome(requests[2])};
}

constexpr std::array kAllSucceed{0, 0, 0};
constexpr std::array kAllFail{FI_EFAULT, FI_EFAULT, FI_EFAULT};

// MPICH registers the whole address space for its dynamic windows.
void try_holes(bool is_old_kernel) {
  for (const bool target_polls : {true, false}) {
    run(2, changeable(), [&](Rank& rank, Endpoint& endpoint) {
      if (is_old_kernel) deny_calls({SYS_madvise}, EINVAL);
      std::byte* const pages = map(6 * kPartSize);
      Window everything{};
      const auto region =
          endpoint.open_region(nullptr, SIZE_MAX, FI_REMOTE_READ | FI_REMOTE_WRITE, everything);
      const Window first =
          rank.gather(Window{reinterpret_cast<uintptr_t>(pages), everything.key})[1];
      const auto part = [&](size_t index, size_t back = 0) {
        return Window{first.address + index * kPartSize - back, first.key};
      };
      // Nothing is mapped after this, which could fill the hole. It is too small for most anyway.
      exercise(endpoint, 1 - rank.index, kPartSize);
      CHECK(munmap(pages + kPartSize, 4 * kKiB) == 0 &&
            mprotect(pages + 3 * kPartSize, kPartSize, PROT_NONE) == 0 &&
            mprotect(pages + 5 * kPartSize, kPartSize, PROT_READ) == 0);
      rank.barrier();
      if (rank.index == 1) {
        target_polls ? rank.await(0, 1) : while_computing(rank, [&] { rank.await(0, 1); });
        return;
      }
      for (const size_t size : {size_t{16}, kPartSize}) {
        // Each ends 8 bytes into the part.
        CHECK(try_all(endpoint, part(1, size - 8), size) == kAllFail);
        CHECK(try_all(endpoint, part(3, size - 8), size) == kAllFail);
        CHECK(try_all(endpoint, part(5, size - 8), size) == (std::array{FI_EFAULT, 0, FI_EFAULT}));
        CHECK(try_all(endpoint, part(0), size) == kAllSucceed);
      }
      CHECK(try_all(endpoint, {UINT64_MAX - 16, first.key}, 8) == kAllFail);
      CHECK(try_all(endpoint, {0, first.key}, 8) == kAllFail);
      rank.reach(1);
    });
  }
}

}  // namespace

TEST_IN(kAll, a_hole_in_a_region_fails_the_access_and_no_other) { try_holes(false); }

// Before Linux 5.14, madvise knows no MADV_POPULATE_READ or MADV_POPULATE_WRITE.
TEST_IN(kShm | kTcp, a_hole_is_found_on_a_kernel_that_cannot_populate) { try_holes(true); }

TEST_IN(kShm, memory_that_is_used_much_is_trusted_until_it_is_unmapped) {
  // The thread would make probes of its own, whenever it stepped in.
  const Setting counted = no_async_progress();
  enum Kind { kWatched, kShared, kNoMonitor };
  for (const Kind kind : {kWatched, kShared, kNoMonitor}) {
    const Setting monitor("FI_MR_CACHE_MONITOR", kind == kNoMonitor ? "disabled" : "userfaultfd");
    run(2, changeable(), [&](Rank& rank, Endpoint& endpoint) {
      std::byte* const pages = map(kPartSize, kind == kShared ? MAP_SHARED : MAP_PRIVATE);
      Window window{};
      const auto region =
          endpoint.open_region(pages, kPartSize, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
      window = rank.gather(window)[1];
      constexpr uint64_t kRounds = 1000;
      for (uint64_t round = 0; round < kRounds && rank.index == 0; ++round)
        CHECK(try_all(endpoint, window, 8) == kAllSucceed);
      rank.barrier();
      if (rank.index == 1) {
        fi_keel_cache_trial trial{sizeof trial, 1, 0, 0, 0, {}};
        const bool was_watched = is_watched(pages);
        check(endpoint.domain_extension().try_cache(endpoint.domain(), &trial), "try_cache");
        CHECK_EQ(was_watched, kind == kWatched && trial.works != 0);
        const uint64_t probes = endpoint.counter("mapping_probes");
        CHECK(was_watched ? probes < kRounds : probes == 3 * kRounds);
        // Something that allows no access takes its place.
        CHECK(munmap(pages, 4 * kKiB) == 0 &&
              mmap(pages, 4 * kKiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
                   -1, 0) == pages);
      }
      rank.barrier();
      if (rank.index == 0)
        CHECK(try_all(endpoint, window, 8) == kAllFail &&
              try_all(endpoint, {window.address + 4 * kKiB, window.key}, 8) == kAllSucceed);
      rank.barrier();
    });
  }
}

// The target makes no call, so its munmap comes at any moment of its thread's work.
TEST_IN(kShm | kTcp, memory_may_be_unmapped_under_a_stream_of_puts_and_gets) {
  const Setting pipelined("FI_KEEL_SINGLE_COPY", "off");
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    Options options;
    options.adjust_hints = [&](fi_info& hints) {
      changeable().adjust_hints(hints);
      hints.domain_attr->data_progress = progress;
    };
    run(2, options, [](Rank& rank, Endpoint& endpoint) {
      // Over TCP, a larger transfer that is caught in the middle ends the link.
      const size_t size = on_tcp() ? 60 * kKiB : kPartSize;
      std::byte* const pages = map(size);
      Window window{};
      const auto region =
          endpoint.open_region(pages, size, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
      window = rank.gather(window)[1];
      if (rank.index == 1) {
        while_computing(rank, [&] {
          // One page of the middle comes and goes, which is too small for other mappings to move
          // in.
          for (Patience patience("the initiator"); rank.step_of(0) == 0; patience.check_clock()) {
            std::byte* const page = pages + 32 * kKiB;
            std::this_thread::sleep_for(std::chrono::microseconds(300));
            CHECK(munmap(page, 4 * kKiB) == 0);
            std::this_thread::sleep_for(std::chrono::microseconds(100));
            CHECK(mmap(page, 4 * kKiB, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == page);
          }
        });
        return;
      }
      Bytes bytes(size, 1);
      size_t failures = 0;
      size_t successes = 0;
      for (Patience patience("both outcomes"); failures < 1000 || successes < 1000;
           patience.check_clock()) {
        Request requests[4];
        const Window small{window.address + 32 * kKiB, window.key};
        endpoint.write(1, bytes.data(), size, window, requests[0]);
        endpoint.write(1, bytes.data(), 4 * kKiB, small, requests[1]);
        endpoint.read(1, bytes.data(), size, window, requests[2]);
        endpoint.read(1, bytes.data(), 4 * kKiB, small, requests[3]);
        for (Request& request : requests) {
          CHECK(endpoint.outcome(request) == 0 || request.error == FI_EFAULT);
          ++(request.error == 0 ? successes : failures);
        }
      }
      rank.reach(1);
    });
  }
}

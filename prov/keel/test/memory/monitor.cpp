// The monitor under the cache: never stale, always on, and harmless.
#include <sys/shm.h>
#include <sys/time.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <thread>

#include "client/job.h"
#include "fabtests/harness/allocator.h"
#include "fabtests/harness/sandbox.h"
#include "memory/mappings.h"
#include "prov/keel/test/groups.h"
#include "prov/keel/test/memory/fake_device.h"

using namespace keel;
using namespace keel::memory;
using namespace keel::test;

namespace {

void eventually(const char* awaited, const std::function<bool()>& condition) {
  for (client::Patience patience(awaited); !condition(); patience.check_clock()) usleep(200);
}

// Entries die on other threads, and are deregistered only at a later call.
void churn(size_t buffers) {
  CacheOnFake fake;
  std::vector<std::future<size_t>> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.push_back(std::async(std::launch::async, [&] {
      size_t stale = 0;
      for (size_t i = 0; i < buffers / 8; ++i) {
        std::byte* data = map_pages(kPage);
        for (int time = 0; time < 2; ++time) stale += fake.sends_fresh(data, kPage) ? 0 : 1;
        munmap(data, kPage);
      }
      return stale;
    }));
  }
  for (auto& thread : threads) CHECK_EQ(thread.get(), 0);
  CHECK_THAT(fake.cache.counters().mr_hits, >, buffers * 3 / 4);
  CHECK_THAT(fake.cache.counters().mr_invalidations, >, buffers * 3 / 4);
}

}  // namespace

TEST_IN(kCache, eight_threads_that_map_and_unmap_never_get_old_pages) { churn(20000); }
TEST_IN(kLongCache, nor_do_they_in_a_long_run) { churn(at_scale(50000, 1000000)); }

TEST_IN(kCache, pages_replaced_without_an_event_are_noticed) {
  for (const bool rewatched : {false, true}) {
    const LoneArea area(2 * kPage);
    CacheOnFake fake;
    CHECK(fake.sends_fresh(area.data, kPage));
    // Had the cache refused the page, nothing below could be stale.
    CHECK_EQ(fake.cache.counters().mr_misses, 1);
    const int segment = shmget(IPC_PRIVATE, kPage, 0600);
    CHECK(shmat(segment, area.data, SHM_REMAP) == area.data &&
          shmctl(segment, IPC_RMID, nullptr) == 0);
    if (rewatched) {
      // Private memory returns, and a neighbouring buffer gets it watched again.
      CHECK(shmdt(area.data) == 0);
      map_pages(kPage, area.data);
      fake.use(area.data + kPage - 8, 8);
    }
    CHECK(fake.sends_fresh(area.data, 8));
  }
}

// NumPy does this to every large array.
TEST_IN(kCache, a_buffer_that_spans_several_areas_is_hit) {
  const LoneArea area(4 * kPage);
  CHECK(madvise(area.data + kPage, kPage, MADV_DONTDUMP) == 0);
  CacheOnFake fake;
  for (int round = 0; round < 3; ++round) CHECK(fake.sends_fresh(area.data, 4 * kPage));
  CHECK(madvise(area.data + 3 * kPage, kPage, MADV_DONTNEED) == 0);
  CHECK(fake.sends_fresh(area.data, 4 * kPage));
  CHECK(fake.cache.counters().mr_hits == 2 && fake.cache.counters().mr_misses == 2);
}

TEST_IN(kCache, mremap_of_a_partly_cached_mapping_works_as_before) {
  CacheOnFake fake;
  size_t size = 16 * kPage;
  std::byte* data = map_pages(size);
  for (int round = 0; round < 500; ++round, size += kPage) {
    CHECK(fake.sends_fresh(data + 2 * kPage, kPage));
    data = static_cast<std::byte*>(mremap(data, size, size + kPage, MREMAP_MAYMOVE));
    CHECK(data != MAP_FAILED);
  }
  munmap(data, size);
  CHECK_EQ(fake.cache.counters().mr_refusals, 0);
}

TEST_IN(kCache, an_area_is_watched_only_while_something_in_it_is_cached) {
  const LoneArea area(8 * kPage);
  const LoneArea elsewhere(kPage);
  CacheOnFake fake;
  const auto becomes_unwatched = [&](std::byte* data) {
    eventually("the watch to end", [&] { return fake.cache.collect(), !is_watched(data); });
  };
  for (const size_t page : {0, 2, 6}) fake.sends_fresh(area.data + page * kPage, kPage);
  CHECK(is_watched(area.data + 7 * kPage) && !is_watched(elsewhere.data));
  // A hole leaves two areas, of which the upper then loses its only entry.
  CHECK(munmap(area.data + 4 * kPage, kPage) == 0 &&
        madvise(area.data + 6 * kPage, kPage, MADV_DONTNEED) == 0);
  becomes_unwatched(area.data + 7 * kPage);
  map_pages(kPage, area.data + 4 * kPage);
  CHECK(mremap(area.data + 2 * kPage, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED,
               elsewhere.data) == elsewhere.data);
  becomes_unwatched(elsewhere.data);
  map_pages(kPage, area.data + 2 * kPage);
  CHECK(is_watched(area.data) && fake.cache.evict_idle());
  becomes_unwatched(area.data);
}

TEST_IN(kCache, a_signal_handler_may_discard_watched_memory_at_any_moment) {
  const LoneArea area(3 * kPage);
  static std::byte* discarded = nullptr;
  static std::atomic<int> signals{0};
  discarded = area.data + 2 * kPage;
  std::signal(SIGALRM, [](int) { madvise(discarded, kPage, MADV_DONTNEED), ++signals; });
  const itimerval often{{0, 500}, {0, 500}};
  setitimer(ITIMER_REAL, &often, nullptr);
  CacheOnFake fake;
  size_t stale = 0;
  for (client::Patience patience("signals"); signals < 1000; patience.spend()) {
    stale += fake.sends_fresh(area.data, kPage) ? 0 : 1;
    if (fake.word % 4 == 0) fake.cache.evict_idle();
  }
  const itimerval never{};
  setitimer(ITIMER_REAL, &never, nullptr);
  std::signal(SIGALRM, SIG_IGN);
  CHECK(stale == 0 && fake.cache.counters().mr_hits > 0);
}

TEST_IN(kCache, a_thousand_caches_open_beside_allocating_threads_and_leak_nothing) {
  const Mapping memory = Mapping::anonymous(kPage);
  const size_t descriptors = count_entries("/proc/self/fd");
  const size_t threads = count_entries("/proc/self/task");
  beside_allocating_threads([&] {
    for (int cycle = 0; cycle < 1000; ++cycle) {
      CacheOnFake fake;
      eventually("a hit", [&] {
        return CHECK(fake.sends_fresh(memory.as<void>(), kPage) && fake.cache.enabled()),
               fake.cache.counters().mr_hits != 0;
      });
    }
  });
  CHECK_EQ(count_entries("/proc/self/fd"), descriptors);
  CHECK(!is_watched(memory.as<void>()));
  eventually("the threads to be gone", [&] { return count_entries("/proc/self/task") <= threads; });
}

// libfabric's core holds one lock across both `valid` and `notify`.
TEST_IN(kCache, an_exported_monitor_answers_while_its_notification_is_held_up) {
  static std::mutex core_lock;
  static std::atomic<int> notified{0};
  fi_ops_mem_notify table{sizeof table, [](fid_mem_monitor*, const void*, size_t) {
                            const std::lock_guard lock(core_lock);
                            ++notified;
                          }};
  const LoneArea area(kPage);
  Monitor monitor(Monitor::Client::foreign_cache);
  fid_mem_monitor* hooks = &monitor.hooks();
  hooks->import_ops = &table;
  CHECK_EQ(hooks->export_ops->start(hooks), 0);
  {
    const std::lock_guard lock(core_lock);
    CHECK(hooks->export_ops->subscribe(hooks, area.data, kPage) == 0 &&
          hooks->export_ops->valid(hooks, area.data, kPage));
    // More than the 4096 events that Userfault's log holds.
    for (int i = 0; i < 5000; ++i) CHECK(madvise(area.data, kPage, MADV_DONTNEED) == 0);
    CHECK(!hooks->export_ops->valid(hooks, area.data, kPage));
  }
  eventually("the watch to end", [&] { return notified > 4096 && !is_watched(area.data); });
}

TEST_IN(kCache, an_allocator_that_discards_watched_pages_does_not_keep_the_monitor_at_work) {
  const auto body = [](client::Rank& /*rank*/) {
    const LoneArea heap(3 * kPage);
    CacheOnFake fake;
    discard_on_every_allocation(heap.data + 2 * kPage);
    for (int round = 0; round < 100; ++round) {
      CHECK(fake.sends_fresh(heap.data, kPage) && fake.sends_fresh(heap.data, kPage));
      if (round % 2 == 0) fake.cache.evict_idle();
    }
    eventually("the monitor to rest", [] {
      const unsigned long before = discards_by_allocator();
      usleep(5000);
      return discards_by_allocator() == before;
    });
    discard_on_every_allocation(nullptr);
    CHECK(discards_by_allocator() >= 100 && fake.cache.counters().mr_hits >= 100);
  };
  client::run_job(1, body, std::chrono::seconds(60));
}

// Kernels before 6.11 cannot be asked about one area, and reading the whole map is slow.
TEST_IN(kCache, a_miss_in_a_new_mapping_does_not_read_the_memory_map) {
  const auto bytes_read = [] {
    const std::string io = read_file("/proc/thread-self/io");
    return std::stoull(io.substr(io.find(' ')));
  };
  CacheOnFake fake;
  CHECK(fake.cache.enabled());
  const size_t before = bytes_read();
  for (size_t pages = 1; pages <= 100; ++pages) {
    std::byte* data = map_pages(pages * kPage);
    fake.use(data, pages * kPage);
    munmap(data, pages * kPage);
  }
  CHECK_THAT(bytes_read() - before, <, kPage);
  CHECK_EQ(fake.cache.counters().mr_misses, 100);
}

TEST_IN(kCache, looking_for_an_areas_bounds_leaves_huge_pages_alone) {
  constexpr size_t kHuge = size_t{2} << 20;
  const Mapping memory = Mapping::aligned(2 * kHuge);
  auto* data = memory.as<std::byte>();
  // No page is touched, so none need be in the pool.
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE | MAP_HUGETLB;
  const bool is_huge = mmap(data, kHuge, PROT_READ | PROT_WRITE, kFlags, -1, 0) == data;
  CHECK(is_huge || !std::filesystem::exists("/sys/kernel/mm/hugepages/hugepages-2048kB"));
  if (!is_huge) map_pages(kHuge, data);
  CacheOnFake fake;
  fake.use(data + kHuge, kPage);
  if (is_huge) CHECK(fake.cache.acquire(Range::of(data, kHuge), kLocalRead) == nullptr);
  CHECK(is_mapped(Range::of(data, 2 * kHuge)));
}

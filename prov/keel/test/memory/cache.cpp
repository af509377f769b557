// The cache's bookkeeping: merging, rights, eviction and refusals.
#include "fabtests/harness/sandbox.h"
#include "memory/memlock.h"
#include "prov/keel/test/groups.h"
#include "prov/keel/test/memory/fake_device.h"

using namespace keel;
using namespace keel::memory;
using namespace keel::test;

TEST_IN(kCache, overlapping_regions_merge_and_neighbours_do_not) {
  const Mapping memory = Mapping::anonymous(8 * kPage);
  auto* data = memory.as<std::byte>();
  CacheOnFake fake;
  fake.sends_fresh(data, 2 * kPage);
  fake.sends_fresh(data + kPage, 2 * kPage + 8);
  CHECK(fake.sends_fresh(data, 3 * kPage));
  CHECK(fake.cache.counters().mr_entries == 1 && fake.cache.counters().mr_hits == 1 &&
        fake.device.pinned_bytes == 3 * kPage + 8);
  fake.sends_fresh(data + 3 * kPage + 8, kPage);
  CHECK_EQ(fake.cache.counters().mr_entries, 2);
}

TEST_IN(kCache, rights_are_part_of_the_key) {
  const Mapping memory = Mapping::anonymous(kPage);
  CacheOnFake fake;
  for (const unsigned rights : {kRemoteRead, kLocalWrite, kRemoteRead, kLocalRead})
    fake.sends_fresh(memory.as<void>(), kPage, rights);
  CHECK(fake.cache.counters().mr_misses == 2 && fake.cache.counters().mr_hits == 2);
}

TEST_IN(kCache, the_least_recently_used_entry_goes_first_whichever_limit_binds) {
  for (int limit = 0; limit < 3; ++limit) {
    const Mapping memory = Mapping::anonymous(3 * kPage);
    Settings settings;
    if (limit == 0) settings.cache_max_count = 2;
    if (limit == 1) settings.cache_max_size = 2 * kPage;
    CacheOnFake fake(settings);
    if (limit == 2) fake.device.memlock = 2 * kPage;
    for (const size_t page : {0, 1, 0, 2, 0, 1})
      CHECK(fake.sends_fresh(memory.as<std::byte>() + page * kPage, kPage));
    CHECK(fake.cache.counters().mr_hits == 2 && fake.cache.counters().mr_evictions == 2 &&
          fake.device.pinned_bytes == 2 * kPage);
  }
}

TEST_IN(kCache, an_entry_in_use_is_neither_evicted_nor_deregistered) {
  const Mapping memory = Mapping::anonymous(2 * kPage);
  Settings settings;
  settings.cache_max_count = 1;
  CacheOnFake fake(settings);
  *memory.as<uint64_t>() = 7;
  Registration* held = fake.cache.acquire(Range::of(memory.as<void>(), kPage), kLocalRead);
  CHECK(fake.cache.acquire(Range::of(memory.as<std::byte>() + kPage, kPage), kLocalRead) ==
        nullptr);
  // This also shows that the fake device does keep old pages.
  CHECK(madvise(memory.as<void>(), kPage, MADV_DONTNEED) == 0);
  fake.cache.collect();
  CHECK(fake.device.read(*held) == 7 && *memory.as<uint64_t>() == 0);
  fake.cache.release(*held);
}

TEST_IN(kCache, memory_that_cannot_be_watched_is_not_cached) {
  const UniqueFd file(memfd_create("test", MFD_CLOEXEC));
  CHECK(ftruncate(file.get(), static_cast<off_t>(kPage)) == 0);
  const Mapping shared = Mapping::shared(file.get(), kPage);
  static uint64_t initialised[2] = {1, 2};
  CacheOnFake fake;
  fake.sends_fresh(shared.as<void>(), kPage);
  fake.sends_fresh(initialised, sizeof initialised);
  CHECK(fake.cache.counters().mr_refusals == 2 && fake.cache.counters().mr_misses == 0 &&
        !is_watched(shared.as<void>()));
}

TEST_IN(kCache, slices_of_an_array_share_a_registration_in_whatever_order_they_come) {
  constexpr size_t kSlices = 1024;
  for (const size_t stride : {size_t{1}, kSlices - 1, size_t{389}}) {
    const LoneArea array(kSlices * kPage);
    CacheOnFake fake;
    for (size_t i = 0; i < kSlices; ++i) fake.use(array.data + i * stride % kSlices * kPage, kPage);
    const Stats stats = fake.cache.counters();
    CHECK_THAT(stats.mr_entries, <=, 2);
    CHECK_THAT(stats.mr_misses, <=, kSlices / 4);
    CHECK_EQ(stats.mr_bytes, kSlices * kPage);
    // The whole goes with any part of it.
    CHECK(madvise(array.data + 500 * kPage, kPage, MADV_DONTNEED) == 0);
    CHECK(fake.sends_fresh(array.data + 500 * kPage, kPage));
    CHECK_EQ(fake.cache.counters().mr_misses, stats.mr_misses + 1);
  }
}

TEST_IN(kCache, without_windows_slices_that_touch_share_a_registration) {
  constexpr size_t kSlices = 256;
  for (const size_t stride : {size_t{1}, kSlices - 1, size_t{101}}) {
    const LoneArea array(kSlices * kPage);
    CacheOnFake fake;
    fake.device.has_windows = false;
    for (size_t i = 0; i < 2 * kSlices; ++i) {
      fake.use(array.data + i * stride % kSlices * kPage, kPage, kRemoteRead);
      CHECK_EQ(fake.device.pinned_bytes, std::min(i + 1, kSlices) * kPage);
    }
    CHECK_THAT(fake.cache.counters().mr_entries, <=, kSlices / 8);
    CHECK_EQ(fake.cache.counters().mr_hits, kSlices);
    CHECK_THAT(fake.device.bytes_ever_pinned, <=, 5 * kSlices * kPage);
    CHECK(madvise(array.data + 100 * kPage, kPage, MADV_DONTNEED) == 0);
    CHECK(fake.sends_fresh(array.data + 100 * kPage, kPage, kRemoteRead));
    CHECK_EQ(fake.cache.counters().mr_misses, kSlices + 1);
  }
}

TEST_IN(kCache, without_windows_a_key_gains_no_byte_and_no_right_that_was_never_lent) {
  constexpr size_t kSlices = 64;
  for (const bool has_gaps : {true, false}) {
    const LoneArea array(kSlices * kPage);
    CacheOnFake fake;
    fake.device.has_windows = false;
    const size_t size = has_gaps ? kPage - 1 : kPage;
    for (size_t i = 0; i < kSlices; ++i)
      fake.use(array.data + i * kPage, size, has_gaps || i % 4 != 0 ? kRemoteRead : kRemoteWrite);
    CHECK(fake.cache.counters().mr_entries == kSlices &&
          fake.device.pinned_bytes == kSlices * size);
  }
  const LoneArea array(8 * kPage);
  CacheOnFake fake;
  fake.device.has_windows = false;
  for (size_t i = 0; i < 8; ++i) fake.use(array.data + i * kPage, kPage, kRemoteRead);
  CHECK_EQ(fake.cache.counters().mr_entries, 1);
  fake.use(array.data + kPage, kPage, kRemoteWrite);
  CHECK_EQ(fake.device.pinned_bytes, kPage);
}

TEST_IN(kCache, buffers_that_lie_far_apart_pin_nothing_between_them) {
  const LoneArea heap(1024 * kPage);
  CacheOnFake fake;
  for (size_t page = 0; page < 1024; page += 16) fake.use(heap.data + page * kPage, kPage);
  CHECK_EQ(fake.cache.counters().mr_bytes, 64 * kPage);
}

TEST_IN(kCache, without_a_memlock_limit_a_quarter_of_the_memory_is_the_bound) {
  const size_t tenth = Range{0, physical_memory() / 10}.whole_pages().size();
  const LoneArea areas[] = {LoneArea(tenth), LoneArea(tenth), LoneArea(tenth)};
  for (const bool is_lifted : {false, true}) {
    Settings settings;
    if (is_lifted) settings.cache_max_size = SIZE_MAX;
    CacheOnFake fake(settings);
    for (const LoneArea& area : areas) fake.use(area.data, tenth);
    CHECK_EQ(fake.cache.counters().mr_bytes, (is_lifted ? 3 : 2) * tenth);
  }
}

// The thread that discards them may not have done so yet, and there will be no second event.
TEST_IN(kCache, pages_that_have_been_discarded_are_never_pinned_unasked) {
  const LoneArea array(64 * kPage);
  CacheOnFake fake;
  fake.use(array.data, kPage);
  CHECK(madvise(array.data + 20 * kPage, kPage, MADV_DONTNEED) == 0);
  for (size_t page = 1; page < 12; ++page) fake.use(array.data + page * kPage, kPage);
  CHECK_THAT(fake.cache.counters().mr_bytes, >, 12 * kPage);
  CHECK_THAT(fake.cache.counters().mr_bytes, <=, 20 * kPage);
}

TEST_IN(kCache, a_block_is_not_widened_again_for_bytes_that_nobody_has_used) {
  const Mapping array = Mapping::aligned(4096 * kPage);
  CacheOnFake fake;
  for (const size_t page : {0, 1, 2, 3, 4, 5, 6, 7, 40, 160, 640, 2560})
    fake.use(array.as<std::byte>() + page * kPage, kPage);
  CHECK_EQ(fake.cache.counters().mr_bytes, (32 + 4) * kPage);
}

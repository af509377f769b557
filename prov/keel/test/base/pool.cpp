#include "base/pool.h"

#include <unistd.h>

#include <random>

#include "fabtests/harness/runner.h"
#include "fabtests/harness/sandbox.h"

using namespace keel;

TEST(a_pool_never_hands_out_a_cell_twice_and_returns_a_burst) {
  constexpr size_t kCellBytes = 704;
  CellPool pool(kCellBytes);
  std::vector<std::pair<uint64_t*, uint64_t>> live;
  live.reserve(100000);
  std::mt19937 random(1);
  uint64_t serial = 0;
  const auto mapped_pages = [] { return std::stoul(test::read_file("/proc/self/statm")); };
  const size_t before = mapped_pages();
  for (const size_t wanted : {1000, 0, 50000, 300, 20000, 19000, 50000, 0}) {
    while (live.size() != wanted) {
      if (live.empty() || random() % 4 < (live.size() < wanted ? 3U : 1U)) {
        auto* cell = static_cast<uint64_t*>(pool.take());
        cell[0] = cell[kCellBytes / 8 - 1] = ++serial;
        live.emplace_back(cell, serial);
        continue;
      }
      std::swap(live[random() % live.size()], live.back());
      const auto [cell, mark] = live.back();
      CHECK(cell[0] == mark && cell[kCellBytes / 8 - 1] == mark);
      pool.give_back(cell);
      live.pop_back();
    }
  }
  CHECK_THAT((mapped_pages() - before) * getpagesize(), <, 4 << 20);
}

#ifdef KEEL_ADDRESS_SANITIZED
#include <sanitizer/asan_interface.h>

TEST(the_sanitizer_sees_which_of_a_pools_objects_are_in_use) {
  Pool<std::array<char, 64>> pool;
  std::array<char, 64>& object = pool.make();
  CHECK(__asan_region_is_poisoned(&object, sizeof object) == nullptr);
  // The next cell of its slab.
  CHECK(__asan_address_is_poisoned(&object + 1));
  pool.destroy(object);
  CHECK(__asan_address_is_poisoned(&object.front()) && __asan_address_is_poisoned(&object.back()));
}
#endif

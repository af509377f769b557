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

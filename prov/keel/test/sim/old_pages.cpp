// The real cache and monitor, a device that keeps old pages, and a change that no event reports.
#include "client/pattern.h"
#include "prov/keel/test/memory/fake_device.h"
#include "prov/keel/test/sim/duo.h"

using namespace keel;
using namespace keel::sim;

namespace {

constexpr int kGuardInstall = 102;
constexpr int kGuardRemove = 103;

// For a kernel before 6.13, which has no guards.
fid_mem_monitor& deaf_monitor() {
  static fi_ops_mem_monitor table{sizeof table,
                                  [](fid_mem_monitor*) { return 0; },
                                  [](fid_mem_monitor*) {},
                                  [](fid_mem_monitor*, const void*, size_t) { return 0; },
                                  [](fid_mem_monitor*, const void*, size_t) {},
                                  [](fid_mem_monitor*, const void*, size_t) { return true; }};
  static fid_mem_monitor hooks{{FI_CLASS_MEM_MONITOR, nullptr, nullptr}, &table, nullptr};
  return hooks;
}

}  // namespace

TEST(a_buffer_that_was_guarded_and_reused_arrives_right) {
  constexpr size_t kSize = 32 << 10;
  constexpr uint64_t kRounds = 12;
  const test::LoneArea area(kSize);
  const auto guard = [&] {
    return madvise(area.data, kSize, kGuardInstall) == 0 &&
           madvise(area.data, kSize, kGuardRemove) == 0;
  };
  const bool has_guards = guard();
  test::CacheOnFake fake;
  fake.device.held_bytes = kSize;
  if (!has_guards) fake.cache.import_monitor(deaf_monitor());

  Duo duo({DirectAccess::by_device});
  size_t stale_keys = 0;
  duo.network.old_pages = [&](LocalBuffer buffer, Access /*access*/) {
    if (buffer.data != area.data) return std::vector<std::byte>();
    memory::Registration* held =
        fake.cache.acquire(Range::of(area.data, kSize), memory::kRemoteRead);
    if (held == nullptr) return std::vector<std::byte>();
    std::vector<std::byte> bytes(kSize);
    fake.device.read(*held, bytes);
    fake.cache.release(*held);
    stale_keys += std::memcmp(bytes.data(), area.data, kSize) != 0 ? 1 : 0;
    return bytes;
  };
  duo.network.on_distrust = [&](LocalBuffer buffer) {
    fake.cache.invalidate(Range::of(buffer.data, buffer.size));
  };
  for (uint64_t round = 0; round < kRounds; ++round) {
    CHECK(has_guards ? guard() : madvise(area.data, kSize, MADV_DONTNEED) == 0);
    client::fill_pattern(area.data, kSize, round);
    CHECK_EQ(duo.b.receive(0, {{duo.memory.data(), kSize}, 0, 0, nullptr, nullptr, kTaggedCall}),
             0);
    CHECK_EQ(duo.a.send(2, {{area.data, kSize}, 0, 0, nullptr, kTaggedCall}), 0);
    CHECK(!duo.await(duo.a).error && !duo.await(duo.b).error);
    CHECK(client::has_pattern(duo.memory.data(), kSize, round));
  }
  // The network has some of them copied from the start.
  CHECK_THAT(duo.b.stats().transfers_redone, >, 0);
  CHECK_THAT(duo.b.stats().transfers_redone, <=, stale_keys);
}

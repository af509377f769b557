// Memory whose pages are replaced while a device holds the old ones.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/map_apart.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

constexpr size_t kReplacedSize = 64 * kKiB;
constexpr int kDontNeedLocked = 24;

enum class Change { raw_unmap, dont_need_locked, shared_unmap };

class Replaceable {
 public:
  explicit Replaceable(Change change) : change_(change), data(map(nullptr)) {}
  Replaceable(const Replaceable&) = delete;
  Replaceable& operator=(const Replaceable&) = delete;
  ~Replaceable() { munmap(data, kReplacedSize); }

  void replace() const {
    if (change_ == Change::dont_need_locked)
      return CHECK(madvise(data, kReplacedSize, kDontNeedLocked) == 0);
    CHECK(syscall(SYS_munmap, data, kReplacedSize) == 0 && map(data) == data);
  }
  void fill(uint64_t seed) const { fill_pattern(data, kReplacedSize, seed); }
  bool has(uint64_t seed) const { return has_pattern(data, kReplacedSize, seed); }

 private:
  std::byte* map(void* at) const {
    const int flags = MAP_ANONYMOUS | (change_ == Change::shared_unmap ? MAP_SHARED : MAP_PRIVATE);
    void* made = at == nullptr ? map_apart(kReplacedSize, flags)
                               : mmap(at, kReplacedSize, PROT_READ | PROT_WRITE,
                                      flags | MAP_FIXED_NOREPLACE, -1, 0);
    CHECK(made != MAP_FAILED);
    return static_cast<std::byte*>(made);
  }

  const Change change_;

 public:
  std::byte* const data;
};

// Rank 0 puts and gets with a descriptor and a key, and `replacing` has new pages in round 2.
void put_and_get_twice(Rank& rank, Endpoint& endpoint, Change change, size_t replacing) {
  const Replaceable memory(change);
  Window own{};
  const auto region = endpoint.open_region(
      memory.data, kReplacedSize, FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, own);
  const Window theirs = rank.gather(own)[1 - rank.index];
  for (const uint64_t round : {10, 20}) {
    if (round == 20 && rank.index == replacing) memory.replace();
    for (const size_t source : {0, 1}) {
      memory.fill(rank.index == source ? round + source : 0);
      // A call into keel is what tells a target's peer that the memory is ready.
      greet(endpoint, 1 - rank.index);
      Request request;
      void* desc = fi_mr_desc(region.get());
      if (rank.index == 0) {
        source == 0 ? endpoint.write(1, memory.data, kReplacedSize, theirs, request, desc)
                    : endpoint.read(1, memory.data, kReplacedSize, theirs, request, desc);
        endpoint.wait(request);
      }
      rank.barrier();
      CHECK(memory.has(round + source));
      rank.barrier();
    }
  }
}

}  // namespace

// Open MPI keeps regions in a cache of its own, which misses these changes.
TEST_IN(kVerbs, a_region_whose_pages_are_replaced_moves_the_new_ones) {
  for (const int mode : {0, int{FI_MR_VIRT_ADDR}}) {
    run(2, with_mr_mode(mode | FI_MR_ALLOCATED | FI_MR_PROV_KEY),
        [](Rank& rank, Endpoint& endpoint) {
          greet(endpoint, 1 - rank.index);
          for (const Change change :
               {Change::raw_unmap, Change::dont_need_locked, Change::shared_unmap}) {
            for (const size_t replacing : {0, 1}) {
              const uint64_t served = endpoint.counter("verbs_rma_requests");
              const uint64_t stale = endpoint.counter("mr_stale_regions");
              put_and_get_twice(rank, endpoint, change, replacing);
              CHECK_THAT(endpoint.counter("verbs_rma_requests") - served, >=,
                         rank.index == 0 ? 2 : 0);
              if (rank.index == replacing)
                CHECK_EQ(endpoint.counter("mr_stale_regions"), stale + 1);
            }
          }
        });
  }
}

TEST_IN(kVerbs, a_region_that_cannot_be_watched_keeps_no_pages) {
  run(2, [](Rank& rank) {
    deny_calls({SYS_userfaultfd});
    // The device that also gives a userfaultfd is root's.
    become_user(some_user());
    Endpoint endpoint(with_mr_mode(FI_MR_ALLOCATED | FI_MR_PROV_KEY));
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    for (const size_t replacing : {0, 1})
      put_and_get_twice(rank, endpoint, Change::raw_unmap, replacing);
    CHECK_EQ(endpoint.counter("verbs_rma_requests") + endpoint.counter("mr_stale_regions"), 0);
    rank.barrier();
  });
}

// The application's monitor says nothing, as keel's does of MADV_GUARD_INSTALL.
TEST_IN(kVerbs, a_message_is_right_though_no_monitor_hears_of_its_new_pages) {
  // What the thread receives is copied, and would not count.
  const Setting counted = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    OwnMonitor deaf;
    check(fi_import_fid(&endpoint.domain()->fid, &deaf.hooks.fid, 0), "fi_import_fid");
    const Replaceable memory(Change::dont_need_locked);
    uint64_t seed = 0;
    pass(rank, endpoint, memory.data, kReplacedSize, ++seed);
    for (const size_t replacing : {0, 1}) {
      if (rank.index == replacing) memory.replace();
      // The second and third are on new registrations.
      for (int time = 0; time < 3; ++time) pass(rank, endpoint, memory.data, kReplacedSize, ++seed);
      if (rank.index == 1) CHECK_EQ(endpoint.counter("transfers_redone"), replacing + 1);
    }
    if (rank.index == 1) CHECK_EQ(endpoint.counter("verbs_rdma_read_bytes"), seed * kReplacedSize);
  });
}

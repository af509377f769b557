// Keeps a peer's access to a part of a region that is not mapped from crashing this process.
//
// keel has no signal handler, so it asks the kernel first. That costs more than a small RMA, so an
// area that peers use much is put under the memory monitor, and then trusted until it changes.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "base/io_list.h"
#include "base/range.h"
#include "base/stats.h"
#include "memory/monitor.h"
#include "memory/regions.h"
#include "memory/samples.h"

namespace keel::memory {

// Each worker has one, and uses it under its lock.
class MappingCheck {
 public:
  enum class Method { none, probes, probes_and_monitor };

  MappingCheck(Method method, Stats& stats);
  MappingCheck(const MappingCheck&) = delete;
  MappingCheck& operator=(const MappingCheck&) = delete;
  ~MappingCheck();

  // Whether `range`, which lies in `region`, can be accessed now.
  bool admits(Range range, bool writes, const Region& region) noexcept {
    // The application's own munmap comes before this load, in its thread or by the worker's lock.
    return (latest_.contains(range) && epoch_->load(std::memory_order_relaxed) == seen_epoch_) ||
           check(range, writes, region);
  }
  // Like `admits`, but cheaper, for a later part of memory that `admits` has accepted.
  bool still_admits(const IoList& memory, size_t offset, size_t size) noexcept;
  // Asks the kernel, even about memory that is watched.
  bool probe(const IoList& memory, bool writes) noexcept;
  // Stops watching for a region that closes.
  void forget(Range region) noexcept;

  // For a thread that runs while the application may unmap at any moment: the kernel makes these
  // copies, and they return false where it finds a hole.
  static bool copy_in(const IoList& memory, size_t offset, const std::byte* from,
                      size_t size) noexcept;
  static bool copy_out(const IoList& memory, size_t offset, std::byte* to, size_t size) noexcept;
  static bool sample(const std::byte* data, const Samples& samples, Samples::Words& words) noexcept;

 private:
  // The part of a region that lies in one area.
  struct Known {
    Range range;
    bool is_writable = false;
    bool is_watched = false;
  };

  bool check(Range range, bool writes, const Region& region) noexcept;
  const Known* find(Range range, bool writes) noexcept;
  void learn(Range range, Range region);
  bool watch(Range range);
  void drop(Known& known) noexcept;
  static void notify(fid_mem_monitor* hooks, const void* data, size_t size);

  // Writable, and watched without a change up to `seen_epoch_`.
  Range latest_;
  const std::atomic<uint64_t>* epoch_ = &still_epoch_;
  uint64_t seen_epoch_ = 0;
  const std::atomic<uint64_t> still_epoch_{0};

  const Method method_;
  Stats& stats_;
  std::array<Known, 8> known_;
  size_t next_known_ = 0;
  // What probes have cost, in pages, since an area was last learnt.
  size_t probing_cost_ = 0;
  std::optional<Monitor> monitor_;
  bool has_monitor_ = false;
  // Guards `watched_` and `has_changed_`, since notifications come on any thread. Nothing is called
  // with it held.
  std::mutex mutex_;
  std::array<Range, 8> watched_;
  std::array<bool, 8> has_changed_{};
};

}  // namespace keel::memory

// The registration cache. It learns of changes through fid_mem_monitor hooks and nothing else.
#pragma once

#include <rdma/fi_ext.h>

#include <array>
#include <atomic>
#include <boost/intrusive/set.hpp>
#include <mutex>
#include <set>
#include <string>

#include "base/clock.h"
#include "base/list.h"
#include "base/range.h"
#include "base/settings.h"
#include "base/stats.h"
#include "base/wakeup_timer.h"
#include "memory/monitor.h"

namespace keel::memory {

// Every registration can be read locally.
enum Rights : unsigned { kLocalRead = 0, kLocalWrite = 1, kRemoteRead = 2, kRemoteWrite = 4 };

// The device, as far as the cache needs to know it.
class Registrar {
 public:
  struct Pinned {
    void* handle = nullptr;
    // At least those asked for.
    unsigned rights = 0;
    // An errno value if there is no handle.
    int failure = 0;
  };

  // A widened range has bytes that were never part of a transfer.
  virtual Pinned pin(Range range, unsigned rights, bool is_widened) = 0;
  virtual void unpin(void* handle) = 0;
  virtual size_t pin_budget() const = 0;
  // Whether a peer's key to a widened range can cover its transfer alone.
  virtual bool confines_keys() const { return true; }
  // Why the application's memory must not be pinned at all, and what to do about it; or nothing.
  virtual std::string_view obstacle() const { return {}; }

 protected:
  ~Registrar() = default;
};

class Registration {
 public:
  void* handle() const { return handle_; }
  unsigned rights() const { return rights_; }

 private:
  friend class Cache;

  size_t used() const { return is_widened_ ? std::min(used_, range_.size()) : range_.size(); }

  boost::intrusive::set_member_hook<boost::intrusive::optimize_size<true>> by_address_;
  // Exact bytes, so that neighbours which only share a page stay separate.
  Range range_;
  // In the idle list or the dead list.
  ListHook queued_;
  void* handle_ = nullptr;
  unsigned rights_ = 0;
  unsigned users_ = 0;
  // How many buffers the entry stands for.
  unsigned slices_ = 1;
  // Whether the entry has bytes that none of those buffers had.
  bool is_widened_ = false;
  // Whether it joins buffers that only touch.
  bool is_run_ = false;
  // For a widened entry: about how many bytes have been asked for.
  size_t used_ = 0;
  // Where the latest hit began, so that repeats of one buffer do not add to `used_`.
  uintptr_t latest_ = 0;
  // The serial of the monitor that holds its subscription, or 0.
  unsigned subscribed_to_ = 0;
  // Set once the entry is pinned. Only such entries count in mr_invalidations when notified.
  std::atomic<bool> cached_{false};
  // Set, under Cache::mutex_, when the entry leaves the tree.
  std::atomic<bool> retired_{false};
};

// A domain's workers share it, so any thread may call it.
class Cache {
 public:
  Cache(Registrar& registrar, const Settings& settings);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  // Starts the monitor on first use.
  bool enabled();
  bool has_started();
  // Which monitor drives the cache, or why it is off and what to do about that.
  std::string status();
  Stats counters();
  Registrar& registrar() const { return registrar_; }
  // Replaces keel's monitor until the application closes its own. Throws.
  void import_monitor(fid_mem_monitor& monitor);

  // Null if the memory cannot be watched or pinned: the caller then copies it.
  Registration* acquire(Range range, unsigned rights) noexcept;
  void release(Registration& registration) noexcept;
  // For a change that no monitor has reported.
  void invalidate(Range range) noexcept;
  // Reserves part of the pin budget for memory that is pinned apart from the cache. Returns false
  // if there is no room even without idle entries.
  bool set_aside(size_t size) noexcept;
  // Undoes `set_aside`. It takes no lock.
  void give_back(size_t size) noexcept;
  // Returns whether there was anything to evict.
  bool evict_idle();
  // Deregisters what notifications have retired, which they cannot do themselves.
  void collect() noexcept;
  // The timer is set whenever a notification leaves something to `collect`. Null means no timer.
  void wake_by(WakeupTimer* wakeup_timer);

 private:
  struct StartOf {
    using type = uintptr_t;
    uintptr_t operator()(const Registration& entry) const { return entry.range_.start; }
  };
  using Tree = boost::intrusive::set<
      Registration, boost::intrusive::key_of_value<StartOf>,
      boost::intrusive::member_hook<Registration, decltype(Registration::by_address_),
                                    &Registration::by_address_>>;
  using Queue = List<Registration, &Registration::queued_>;
  struct Refusal {
    Range range;
    Nanos until = 0;
  };
  enum class State { unstarted, on, off };

  size_t max_bytes() const { return std::min(max_size_, budget_ - set_aside_); }
  std::string why_off() const;
  bool is_on();
  bool may_call_monitor();
  int attach(fid_mem_monitor& monitor);
  void detach();
  static int close_imported(fid* monitor);
  void start();
  static void notify(fid_mem_monitor* monitor, const void* data, size_t size);

  Registration* find_or_create(Range range, unsigned rights);
  void drop_user(Registration& registration);
  Registration* find(Range range, unsigned rights);
  Registration* create(Range range, unsigned rights);
  Registration& insert(Range range, unsigned rights, bool merge);
  bool may_widen(unsigned rights) const;
  int pin(Registration& entry);
  bool evict_one();
  void discard(Registration& entry);
  void destroy_dead();
  bool recently_refused(Range range) const;
  void refuse(Range range, int cause, bool while_pinning);
  void explain_copy(Range range, std::string_view reason);

  // These need `mutex_`.
  Tree::iterator first_over(Range range);
  Range widened(Range range, Range area);
  Range joined_run(Range range, unsigned rights);
  size_t retire_over(Range range);
  void retire(Registration& entry);

  Registrar& registrar_;
  const Settings& settings_;
  const size_t budget_;
  const size_t max_size_;

  // Guards the members down to `mutex_`, and is held throughout each public call that uses them.
  // The monitor's notifications do not take it.
  std::mutex calls_;
  Stats stats_;
  size_t pinned_entries_ = 0;
  size_t pinned_bytes_ = 0;
  // Atomic only for `give_back`, which can only leave more room.
  std::atomic<size_t> set_aside_{0};
  State state_ = State::unstarted;
  std::string status_;
  Monitor own_monitor_{Monitor::Client::own_cache};
  fid_mem_monitor* monitor_ = nullptr;
  unsigned monitor_serial_ = 1;
  // Unpinned by a background thread, which could not end their subscriptions.
  Queue unpinned_;
  std::array<Refusal, 16> refusals_;
  size_t next_refusal_ = 0;
  std::set<std::string, std::less<>> reasons_logged_;

  // Guards the members below and each entry's links and users. An imported monitor may notify
  // from inside free(), so nothing allocates, frees or calls out while holding it.
  std::mutex mutex_;
  // No two entries overlap.
  Tree tree_;
  // Least recently used first.
  Queue idle_;
  Queue dead_;
  uint64_t uncounted_invalidations_ = 0;
  WakeupTimer* wakeup_timer_ = nullptr;
  // A hint that spares `collect` the lock.
  std::atomic<bool> has_dead_{false};
};

}  // namespace keel::memory

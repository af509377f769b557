// One object for the whole process.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"

namespace keel {

// The object is never destroyed, so it works during exit. A forked child gets a new one, since the
// parent's may be locked by a thread that the child lacks.
template <class T>
T& per_process() {
  struct Holder {
    unsigned generation = fork_generation();
    T value;
    // Keeps the parent's reachable, for leak checkers.
    Holder* inherited = nullptr;
  };
  static std::atomic<Holder*> current{nullptr};
  Holder* seen = current.load();
  if (seen != nullptr && seen->generation == fork_generation()) return seen->value;
  auto fresh = std::make_unique<Holder>();
  fresh->inherited = seen;
  return (current.compare_exchange_strong(seen, fresh.get()) ? fresh.release() : seen)->value;
}

// The objects of one type that this process has now, the oldest first.
template <class T>
class Instances {
 public:
  static void add(T& object) {
    with_all([&](std::vector<T*>& all) { all.push_back(&object); });
  }
  static void remove(T& object) {
    with_all([&](std::vector<T*>& all) { std::erase(all, &object); });
  }
  // No object is added or removed until `use` returns.
  static auto with_all(auto use) {
    auto& instances = per_process<Instances>();
    const std::lock_guard guard(instances.mutex_);
    return use(instances.all_);
  }

 private:
  // It is taken before any lock of the objects' own.
  std::mutex mutex_;
  std::vector<T*> all_;
};

}  // namespace keel

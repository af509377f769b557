// One object for the whole process.
#pragma once

#include <atomic>
#include <memory>

#include "base/fork.h"

namespace keel {

// It is never destroyed, so it works during exit. A forked child gets a new one, since the
// parent's may be locked and its threads are gone.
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

}  // namespace keel

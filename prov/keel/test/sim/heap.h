// Replaces operator new, to count what is live and to fail chosen allocations of keel's.
#pragma once

#include <cstddef>
#include <utility>

namespace keel::sim {

struct Heap {
  size_t live = 0;
  size_t live_bytes = 0;
  // The next `skipped` of keel's allocations succeed, and then `failing` of them fail.
  size_t skipped = 0;
  size_t failing = 0;
  size_t failures = 0;
  bool is_in_keel = false;
};
extern Heap heap;

// Says whose code runs until the end of the scope.
template <bool IsKeel>
class Running {
 public:
  Running() = default;
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { heap.is_in_keel = before_; }

 private:
  const bool before_ = std::exchange(heap.is_in_keel, IsKeel);
};
using InKeel = Running<true>;
using InTest = Running<false>;

}  // namespace keel::sim

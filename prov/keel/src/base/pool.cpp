#include "base/pool.h"

#include <algorithm>

#include "base/error.h"

#ifdef KEEL_ADDRESS_SANITIZED
#include <sanitizer/asan_interface.h>
#include <sanitizer/lsan_interface.h>
#define KEEL_TELL_SANITIZER(call) call
#else
#define KEEL_TELL_SANITIZER(call)
#endif

namespace keel {
namespace {

// 2 MiB, so that bursts of a usual size cost no system calls.
constexpr size_t kUnusedSlabsKept = 32;
// Cells are cut a page at a time, so that the rest of a slab stays untouched.
constexpr size_t kBytesPerCut = 4096;

}  // namespace

#ifdef KEEL_DEBUG
void CellPool::show([[maybe_unused]] Cell* cell) noexcept {
  KEEL_TELL_SANITIZER(__asan_unpoison_memory_region(cell, cell_size_));
  ++cells_in_use_;
}

void CellPool::hide([[maybe_unused]] Cell* cell) noexcept {
  KEEL_TELL_SANITIZER(__asan_poison_memory_region(cell, cell_size_));
  --cells_in_use_;
}
#endif

CellPool::~CellPool() {
  KEEL_ASSERT(cells_in_use_ == 0 && partly_used_.empty());
  while (!unused_.empty()) unmap(unused_.front());
  if (current_ != nullptr) unmap(*current_);
}

void CellPool::unmap(Slab& slab) noexcept {
  const Mapping memory = std::move(slab.memory);
  slab.~Slab();
  KEEL_TELL_SANITIZER(__lsan_unregister_root_region(&slab, kSlabBytes));
  KEEL_TELL_SANITIZER(__asan_unpoison_memory_region(&slab, kSlabBytes));
}

CellPool::Slab& CellPool::next_slab() {
  if (List<Slab>& list = partly_used_.empty() ? unused_ : partly_used_; !list.empty()) {
    Slab& slab = list.front();
    list.pop_front();
    if (&list == &unused_) --unused_count_;
    return slab;
  }
  try {
    Mapping memory = Mapping::aligned(kSlabBytes);
    void* start = memory.as<void>();
    // What an open endpoint's requests point to is no leak at exit.
    KEEL_TELL_SANITIZER(__lsan_register_root_region(start, kSlabBytes));
    return *new (start) Slab{std::move(memory), {}};
  } catch (const Error&) {
    throw std::bad_alloc();
  }
}

void CellPool::refill() {
  if (current_ == nullptr || current_->cut == capacity()) current_ = &next_slab();
  Slab& slab = *current_;
  free_ = std::exchange(slab.free, nullptr);
  if (free_ == nullptr) {
    const size_t count = std::min(capacity() - slab.cut, kBytesPerCut / cell_size_);
    auto* cells = reinterpret_cast<std::byte*>(&slab + 1) + slab.cut * cell_size_;
    for (size_t i = count; i-- > 0;) free_ = new (cells + i * cell_size_) Cell{free_};
    KEEL_TELL_SANITIZER(__asan_poison_memory_region(cells, count * cell_size_));
    slab.cut += count;
  }
  slab.taken = slab.cut;
}

void CellPool::refile(Slab& slab) noexcept {
  if (slab.taken != 0) {
    partly_used_.push_back(slab);
  } else if (unused_count_ < kUnusedSlabsKept) {
    slab.hook.unlink();
    unused_.push_front(slab);
    ++unused_count_;
  } else {
    unmap(slab);
  }
}

}  // namespace keel

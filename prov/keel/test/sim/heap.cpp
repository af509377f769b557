#include "prov/keel/test/sim/heap.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace keel::sim {

Heap heap;

namespace {

void* allocate(size_t size, size_t alignment) {
  if (heap.is_in_keel && heap.failing != 0 && (heap.skipped == 0 || heap.skipped-- == 0)) {
    --heap.failing;
    ++heap.failures;
    throw std::bad_alloc();
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, alignof(max_align_t)), size) != 0) std::abort();
  ++heap.live;
  heap.live_bytes += malloc_usable_size(memory);
  return memory;
}

void release(void* memory) noexcept {
  if (memory == nullptr) return;
  --heap.live;
  heap.live_bytes -= malloc_usable_size(memory);
  std::free(memory);
}

}  // namespace
}  // namespace keel::sim

using keel::sim::allocate;
using keel::sim::release;

void* operator new(size_t size) { return allocate(size, 0); }
void* operator new[](size_t size) { return allocate(size, 0); }
void* operator new(size_t size, std::align_val_t alignment) {
  return allocate(size, static_cast<size_t>(alignment));
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete[](void* memory) noexcept { release(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { release(memory); }
void operator delete[](void* memory, size_t /*size*/) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { release(memory); }
void operator delete(void* memory, size_t /*size*/, std::align_val_t /*alignment*/) noexcept {
  release(memory);
}

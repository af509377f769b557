#include "fabtests/harness/allocator.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace keel::test {
namespace {

std::atomic<void*> discarded_page{nullptr};
std::atomic<unsigned long> discards{0};

[[maybe_unused]] void discard() {
  void* page = discarded_page.load(std::memory_order_relaxed);
  if (page != nullptr && madvise(page, 1, MADV_DONTNEED) == 0) ++discards;
}

}  // namespace

void discard_on_every_allocation(void* page) { discarded_page = page; }
unsigned long discards_by_allocator() { return discards; }

}  // namespace keel::test

#ifdef KEEL_SANITIZED

// A sanitizer has its own operators, and calls these.
extern "C" [[gnu::visibility("default")]] void __sanitizer_malloc_hook(const volatile void*,
                                                                       size_t) {  // NOLINT
  keel::test::discard();
}
extern "C" [[gnu::visibility("default")]] void __sanitizer_free_hook(
    const volatile void*) {  // NOLINT
  keel::test::discard();
}

#else

void* operator new(size_t size) {
  keel::test::discard();
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept {
  keel::test::discard();
  std::free(memory);
}

void operator delete(void* memory, size_t /*size*/) noexcept { operator delete(memory); }

#endif

// Memory that does not come from malloc. The application's allocator may unmap or discard watched
// pages in any call, and handling that event must not cause another.
#pragma once

#include <sys/mman.h>

#include <memory_resource>

namespace keel::memory {

// For one thread at a time.
class OwnHeap {
 public:
  std::pmr::memory_resource* get() { return &pools_; }

 private:
  class Pages final : public std::pmr::memory_resource {
    void* do_allocate(size_t size, size_t /*alignment*/) override {
      void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data == MAP_FAILED) throw std::bad_alloc();
      return data;
    }
    void do_deallocate(void* data, size_t size, size_t /*alignment*/) override {
      munmap(data, size);
    }
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }
  };

  // Enough for most processes, which then get no new mapping in the middle of their own work.
  static constexpr size_t kFirstBytes = size_t{1} << 20;
  // A block larger than this bypasses the pools, and its memory is never reused.
  static constexpr size_t kLargestBlock = size_t{4} << 20;

  Pages pages_;
  std::pmr::monotonic_buffer_resource arena_{kFirstBytes, &pages_};
  std::pmr::unsynchronized_pool_resource pools_{{0, kLargestBlock}, &arena_};
};

}  // namespace keel::memory

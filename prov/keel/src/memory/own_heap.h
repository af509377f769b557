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
      // This also keeps it from merging with the application's areas.
      madvise(data, size, MADV_DONTFORK);
      return data;
    }
    void do_deallocate(void* data, size_t size, size_t /*alignment*/) override {
      munmap(data, size);
    }
    bool do_is_equal(const memory_resource& other) const noexcept override {
      return this == &other;
    }
  };

  Pages pages_;
  std::pmr::unsynchronized_pool_resource pools_{&pages_};
};

}  // namespace keel::memory

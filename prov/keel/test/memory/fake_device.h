// A device that really keeps the pages it registered, as a NIC does: a pipe holds a reference
// to the first pages of each region, whatever later happens at its address.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "base/handles.h"
#include "fabtests/harness/runner.h"
#include "memory/cache.h"

namespace keel::test {

inline const size_t kPage = page_size();

class FakeDevice final : public memory::Registrar {
 public:
  Pinned pin(Range range, unsigned rights, bool /*is_widened*/) override {
    if (pinned_bytes + range.size() > memlock) return {nullptr, 0, ENOMEM};
    auto* region = new Region{Pipe(), range.size()};
    const iovec held{range.pointer(), held_bytes};
    CHECK_EQ(vmsplice(region->pipe.ends[1], &held, 1, 0), held_bytes);
    pinned_bytes += range.size();
    bytes_ever_pinned += range.size();
    return {region, rights, 0};
  }

  void unpin(void* handle) override {
    pinned_bytes -= static_cast<Region*>(handle)->size;
    delete static_cast<Region*>(handle);
  }

  size_t pin_budget() const override { return SIZE_MAX; }
  bool confines_keys() const override { return has_windows; }

  // The start of the region, as the device would send it now.
  void read(const memory::Registration& registration, std::span<std::byte> bytes) const {
    CHECK_EQ(tee(static_cast<Region*>(registration.handle())->pipe.ends[0], scratch_.ends[1],
                 bytes.size(), 0),
             bytes.size());
    CHECK_EQ(::read(scratch_.ends[0], bytes.data(), bytes.size()), bytes.size());
  }
  uint64_t read(const memory::Registration& registration) const {
    uint64_t word = 0;
    read(registration, std::as_writable_bytes(std::span(&word, 1)));
    return word;
  }

  // Of each region. A pipe has room for 16 pages.
  size_t held_bytes = sizeof(uint64_t);

  size_t pinned_bytes = 0;
  size_t memlock = SIZE_MAX;
  bool has_windows = true;
  size_t bytes_ever_pinned = 0;

 private:
  struct Pipe {
    Pipe() { CHECK(pipe2(ends, O_CLOEXEC) == 0); }
    Pipe(const Pipe&) = delete;
    Pipe& operator=(const Pipe&) = delete;
    ~Pipe() { close(ends[0]), close(ends[1]); }
    int ends[2] = {};
  };
  struct Region {
    Pipe pipe;
    size_t size;
  };

  Pipe scratch_;
};

struct CacheOnFake {
  explicit CacheOnFake(Settings given = {}) : settings(std::move(given)) {}

  // Writes a new word, and returns whether the device sends it. Memory that the cache refuses would
  // be copied, so that counts as fresh.
  bool sends_fresh(void* data, size_t size, unsigned rights = memory::kLocalRead) {
    const std::lock_guard lock(domain_lock);
    *static_cast<uint64_t*>(data) = ++word;
    memory::Registration* registration = cache.acquire(Range::of(data, size), rights);
    if (registration == nullptr) return true;
    const bool fresh = device.read(*registration) == word;
    cache.release(*registration);
    return fresh;
  }

  void use(void* data, size_t size, unsigned rights = memory::kLocalRead) {
    memory::Registration* registration = cache.acquire(Range::of(data, size), rights);
    CHECK(registration != nullptr);
    cache.release(*registration);
  }

  std::mutex domain_lock;
  Settings settings;
  FakeDevice device;
  memory::Cache cache{device, settings};
  uint64_t word = 0;
};

// Guard pages keep the area from merging with others.
struct LoneArea {
  explicit LoneArea(size_t size)
      : outer(Mapping::anonymous(size + 2 * kPage)), data(outer.as<std::byte>() + kPage) {
    mprotect(data - kPage, kPage, PROT_NONE);
    mprotect(data + size, kPage, PROT_NONE);
  }
  Mapping outer;
  std::byte* data;
};

inline std::byte* map_pages(size_t size, void* at = nullptr) {
  void* data = mmap(at, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0), -1, 0);
  CHECK(data != MAP_FAILED);
  return static_cast<std::byte*>(data);
}

}  // namespace keel::test

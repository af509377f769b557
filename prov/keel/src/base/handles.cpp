#include "base/handles.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "base/error.h"
#include "base/fork.h"

namespace keel {

UniqueFd::UniqueFd(int fd) : fd_(fd) { close_on_fork(fd); }

void UniqueFd::reset() {
  if (fd_ < 0) return;
  keep_on_fork(fd_);
  close(std::exchange(fd_, -1));
}

Mapping::Mapping(int fd, size_t size, int flags) : size_(size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (data == MAP_FAILED) throw system_error(format("map %zu bytes", size).c_str());
  data_ = data;
  madvise(data, size, MADV_DONTFORK);
}

Mapping Mapping::anonymous(size_t size) { return {-1, size, MAP_PRIVATE | MAP_ANONYMOUS}; }
Mapping Mapping::shared(int fd, size_t size) { return {fd, size, MAP_SHARED}; }

Mapping Mapping::aligned(size_t size) {
  Mapping mapping = anonymous(2 * size);
  auto* start = mapping.as<std::byte>();
  // The upper part, because the kernel hands out addresses downwards and can then merge areas.
  const size_t before = size - reinterpret_cast<uintptr_t>(start) % size;
  munmap(start, before);
  if (before != size) munmap(start + before + size, size - before);
  mapping.data_ = start + before;
  mapping.size_ = size;
  return mapping;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace keel

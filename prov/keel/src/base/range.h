// A half-open interval of addresses or offsets.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace keel {

inline size_t page_size() { return static_cast<size_t>(getpagesize()); }

struct Range {
  uintptr_t start = 0;
  uintptr_t end = 0;

  static Range of(const void* data, size_t size) {
    const auto start = reinterpret_cast<uintptr_t>(data);
    return {start, start + std::min(size, UINTPTR_MAX - start)};
  }

  void* pointer() const { return reinterpret_cast<void*>(start); }
  size_t size() const { return end - start; }
  bool empty() const { return start >= end; }
  bool contains(Range other) const { return start <= other.start && other.end <= end; }
  bool overlaps(Range other) const { return start < other.end && other.start < end; }
  Range joined(Range other) const {
    return {std::min(start, other.start), std::max(end, other.end)};
  }
  Range clipped(Range other) const {
    return {std::max(start, other.start), std::min(end, other.end)};
  }
  Range whole_pages() const {
    static const uintptr_t mask = page_size() - 1;
    return {start & ~mask, (std::min(end, ~mask) + mask) & ~mask};
  }
  bool operator==(const Range&) const = default;
};

}  // namespace keel

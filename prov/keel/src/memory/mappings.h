// The process's own memory map.
#pragma once

#include <memory_resource>
#include <vector>

#include "base/handles.h"
#include "base/range.h"

namespace keel::memory {

// One entry of /proc/self/maps.
struct Area {
  Range range;
  // Private and backed by no file: the only memory whose every change userfaultfd reports.
  bool anonymous = false;
  bool readable = false;
  bool writable = false;
};

using Areas = std::pmr::vector<Area>;

class MemoryMap {
 public:
  explicit MemoryMap(std::pmr::memory_resource* heap = std::pmr::new_delete_resource());

  // Whether the kernel has PROCMAP_QUERY. Otherwise each call below parses the map from its start.
  bool is_cheap() const { return can_query_; }

  // The areas that overlap `range`, in order, and then the first one above it.
  Areas areas_from(Range range);
  // Whether the range has no gap, and each area in it grants that access.
  bool allows(Range range, bool writes);

 private:
  bool query(Range range, Areas& areas) const;
  void parse(Range range, Areas& areas) const;

  std::pmr::memory_resource* const heap_;
  UniqueFd file_;
  bool can_query_ = true;
};

// Whether every page of the range has a mapping, of any kind. It is one cheap system call.
bool is_mapped(Range range) noexcept;
// Whether this process could read, or write, the range without a signal. It faults the pages in.
// Before Linux 5.14 it takes a system call for each page.
bool is_accessible(Range range, bool writes) noexcept;

}  // namespace keel::memory

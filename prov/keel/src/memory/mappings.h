// The process's own memory map.
#pragma once

#include <vector>

#include "base/handles.h"
#include "base/range.h"

namespace keel::memory {

// One entry of /proc/self/maps.
struct Area {
  Range range;
  // Private and backed by no file: the only memory whose every change userfaultfd reports.
  bool anonymous = false;
};

class MemoryMap {
 public:
  MemoryMap();

  // The areas that overlap `range`, in order, and then the first one above it.
  std::vector<Area> areas_from(Range range);

 private:
  bool query(Range range, std::vector<Area>& areas) const;
  void parse(Range range, std::vector<Area>& areas) const;

  UniqueFd file_;
  bool can_query_ = true;
};

}  // namespace keel::memory

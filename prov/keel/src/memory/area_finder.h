// Finds the area that holds an address on kernels before 6.11, whose only other way is to read all
// of /proc/self/maps. With a thousand areas that read takes a millisecond, and AreaFinder takes
// microseconds.
#pragma once

#include <optional>

#include "base/handles.h"
#include "base/range.h"

namespace keel::memory {

class AreaFinder {
 public:
  AreaFinder();

  // Whether the method gave the right answers for test areas of known bounds and kinds.
  bool works() const { return works_; }
  // Nothing unless the area is private and has no file.
  std::optional<Range> anonymous_area_at(uintptr_t address) const;

 private:
  bool passes_trial() const;

  UniqueFd mapped_files_;
  bool works_;
};

}  // namespace keel::memory

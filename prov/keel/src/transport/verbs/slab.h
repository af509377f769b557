// Message buffers, pinned together.
#pragma once

#include "base/handles.h"
#include "transport/verbs/handles.h"

namespace keel::verbs {

class Device;

struct Buffer {
  std::byte* data = nullptr;
  uint32_t key = 0;
};

class Slab {
 public:
  // An endpoint cannot do with fewer.
  static constexpr size_t kFewestToReceive = 4;
  static constexpr size_t kFewestToSend = 2;

  // Halves `count` down to `fewest` until they can be pinned. Throws an Error that names the
  // memlock limit if even those do not fit.
  Slab(Device& device, size_t stride, size_t count, size_t fewest);

  size_t count() const { return count_; }
  Buffer at(size_t index) const {
    return {memory_.as<std::byte>() + index * stride_, region_->lkey};
  }

 private:
  Mapping memory_;
  Handle<ibv_mr> region_;
  size_t stride_;
  size_t count_;
};

}  // namespace keel::verbs

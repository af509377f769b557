// fid_fabric.
#pragma once

#include "ofi/object.h"

namespace keel::ofi {

class Fabric : public Object<Fabric, fid_fabric, FI_CLASS_FABRIC> {
 public:
  explicit Fabric(void* context);
  ~Fabric();

  // Returns `wanted` if it is open, or the oldest open fabric if `wanted` is null. Otherwise null.
  static Fabric* find(const fid_fabric* wanted);
  static void* extension(const char* name);
};

}  // namespace keel::ofi

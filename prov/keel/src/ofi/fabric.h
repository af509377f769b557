// fid_fabric.
#pragma once

#include "ofi/object.h"

namespace keel::ofi {

class Fabric : public Object<Fabric, fid_fabric, FI_CLASS_FABRIC> {
 public:
  explicit Fabric(void* context);
  ~Fabric();

  // That one if it is open, or for null the oldest that is. Otherwise null.
  static Fabric* find(const fid_fabric* wanted);
  static void* extension(const char* name);
};

}  // namespace keel::ofi

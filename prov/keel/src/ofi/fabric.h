// fid_fabric.
#pragma once

#include "ofi/object.h"

namespace keel::ofi {

class Fabric : public Object<Fabric, fid_fabric, FI_CLASS_FABRIC> {
 public:
  explicit Fabric(void* context);

  static void* extension(const char* name);
};

}  // namespace keel::ofi

// What the provider and the tools call each path.
#pragma once

#include <rdma/fi_ext_keel.h>

namespace keel {

inline const char* path_name(fi_keel_path path) {
  constexpr const char* kNames[] = {
      "pending", "none", "self", "shared memory with single copy", "shared memory", "verbs", "TCP"};
  return kNames[path];
}

}  // namespace keel

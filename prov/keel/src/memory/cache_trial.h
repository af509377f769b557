// Shows, by trying one, whether a registration cache works in this process.
#pragma once

#include <string>

#include "memory/cache.h"

namespace keel::memory {

struct CacheTrial {
  bool works = false;
  double hit_nanoseconds = 0;
  std::string status;
};

// Without a registrar, nothing is pinned and all else is real.
CacheTrial try_cache(Registrar* registrar, const Settings& settings, size_t entries);

}  // namespace keel::memory

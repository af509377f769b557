// Which path would reach another process, judged from outside it.
#pragma once

#include <sys/types.h>

#include <string>

#include "base/settings.h"

namespace keel::info {

struct Forecast {
  std::string path;
  std::string reason;
};

// Throws if there is no such process.
Forecast forecast(pid_t pid, const Settings& settings, bool has_device);

}  // namespace keel::info

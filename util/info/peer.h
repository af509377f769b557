// Which path would reach another process, judged from outside it.
#pragma once

#include <rdma/fi_ext_keel.h>
#include <sys/types.h>

#include <string>

#include "base/settings.h"

namespace keel::info {

struct Forecast {
  std::string path;
  std::string reason;
};

// `remote_path` is what serves where shared memory cannot. Throws if there is no such process.
Forecast forecast(pid_t pid, const Settings& settings, fi_keel_path remote_path);

}  // namespace keel::info

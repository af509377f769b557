// keel-info --job.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

namespace keel::info::job {

struct Request {
  // 0 for this user's job on this node.
  pid_t pid = 0;
  bool watches = false;
  bool json = false;
  bool prometheus = false;
  std::optional<std::string> html_file;
};

// Returns the exit status.
int show(const Request& request);

}  // namespace keel::info::job

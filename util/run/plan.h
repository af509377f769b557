// The variables that send a job's traffic through keel.
#pragma once

#include <map>

#include "run/job.h"

namespace keel::run {

struct Plan {
  std::map<std::string, std::string> variables;
  // Those that Open MPI is told to pass to other nodes.
  std::vector<std::string> forwarded;
  // Why the job's messages will not go through keel, for the user.
  std::vector<std::string> notices;
};

// `is_for_later` says that the user may set more variables before the launcher runs. Throws if the
// provider is missing.
Plan plan_for(const Job& job, bool all_traffic, bool is_for_later);

}  // namespace keel::run

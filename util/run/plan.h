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

// Throws if the provider is missing.
Plan plan_for(const Job& job, bool all_traffic);

}  // namespace keel::run

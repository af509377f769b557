// Says who waits for whom, and why.
#pragma once

#include "info/job/phrases.h"

namespace keel::info::job {

struct Finding {
  // One of the kinds that keel-info(1) lists.
  const char* kind;
  std::string text;
  Indices members{};
};

struct Diagnosis {
  // Also sets each member's state, and marks the late members and the slow routes.
  explicit Diagnosis(Job& job);

  // The most important comes first.
  std::vector<Finding> findings;
  // What keel cannot see.
  std::vector<std::string> notes;
  // There is a deadlock, or a member that has not answered.
  bool is_bad = false;
};

// In outliers.cpp.
void find_late_members(Job& job, std::vector<Finding>& findings);
void find_slow_routes(Job& job, std::vector<Finding>& findings);

}  // namespace keel::info::job

// keel-info --inspect: asks running processes what their endpoints hold and wait for.
#pragma once

#include "info/survey.h"

namespace keel::info {

// One object for each process: its `pid`, its `endpoints`, and a `problem` if any did not answer.
// A PID of 0 means all that this user may inspect.
Json inspect(pid_t pid);
// Whatever a process has said is printed as text, with its control characters escaped.
void print_inspection(const Json& processes);

}  // namespace keel::info

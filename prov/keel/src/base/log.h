// Lines for libfabric's log, shown according to FI_LOG_LEVEL.
#pragma once

#include <string>

struct fi_provider;

namespace keel::log {

// Until this is called, lines are dropped.
void attach(const fi_provider* provider);

void warn(const std::string& line);
void info(const std::string& line);

}  // namespace keel::log

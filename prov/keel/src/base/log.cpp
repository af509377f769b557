#include "base/log.h"

#include <rdma/providers/fi_log.h>

namespace keel::log {
namespace {

const fi_provider* attached_provider = nullptr;

void write(fi_log_level level, const std::string& line) {
  if (attached_provider != nullptr && fi_log_enabled(attached_provider, level, FI_LOG_CORE) != 0)
    fi_log(attached_provider, level, FI_LOG_CORE, "keel", 0, "%s\n", line.c_str());
}

}  // namespace

void attach(const fi_provider* provider) { attached_provider = provider; }
void warn(const std::string& line) { write(FI_LOG_WARN, line); }
void info(const std::string& line) { write(FI_LOG_INFO, line); }

}  // namespace keel::log

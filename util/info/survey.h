// What keel-info finds out. The names are those of its JSON output.
#pragma once

#include <sys/types.h>

#include <nlohmann/json.hpp>

namespace keel::info {

using Json = nlohmann::ordered_json;

// Opens keel and tries it. With a PID, also says which path would reach that process.
Json survey(pid_t peer);

}  // namespace keel::info

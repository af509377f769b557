// What is known of one of a job's endpoints.
#pragma once

#include <map>

#include "inspect/status.h"

namespace keel::info::job {

using inspect::Status;

// Why an endpoint has given no answer.
enum class Silence : uint8_t {
  none,
  // Nothing listens for it.
  gone,
  stopped,
  // Its host does not answer.
  unreachable,
  // Its host answers, but the endpoint does not.
  unresponsive,
  // It cannot be asked; Endpoint::reason says why.
  barred,
};

struct Endpoint {
  // Its answers to the last look, and to the one before.
  std::optional<Status> status;
  std::optional<Status> earlier;
  Silence silence = Silence::none;
  // Why it is barred.
  std::string reason;
  // From any of its answers.
  std::optional<Status::Summary> last_summary;
  std::optional<inspect::Contact> contact;
  // Set for an endpoint in this network namespace.
  std::string socket_name;
  ino_t socket_inode = 0;
  pid_t local_pid = 0;
};

// By their ids.
using Endpoints = std::map<uint64_t, const Endpoint*>;

}  // namespace keel::info::job

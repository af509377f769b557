// What /proc tells of other processes, and the way into their network namespaces.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace keel::info {

// All that /proc shows, or for a PID other than 0 that one alone.
std::vector<pid_t> processes_like(pid_t pid);
// The PID as that process sees it, which in a container is another. Throws if there is none.
pid_t own_view_of(pid_t pid);
// Empty for a process that this user may not look into.
std::string network_namespace_of(pid_t pid);

// The names and inodes of the listening Unix sockets in that process's network namespace.
std::map<std::string, ino_t> listeners_beside(pid_t pid, const std::string& prefix);
bool has_socket(pid_t pid, ino_t inode);

// Returns false if this user may not go there.
bool join_network_of(pid_t pid);
// Runs `ask` in a child that has joined that process's network namespace, and returns its result.
// There is none if this user may not go there.
std::optional<std::string> in_network_namespace_of(pid_t pid,
                                                   const std::function<std::string()>& ask);

}  // namespace keel::info

// What /proc tells of other processes, and the way into their network namespaces.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace keel::info {

// Just `pid`, or for 0 every PID in /proc.
std::vector<pid_t> processes_like(pid_t pid);
// The process's PID in its own PID namespace. Throws if there is no such process.
pid_t own_view_of(pid_t pid);
// Empty for a process that this user may not look into.
std::string network_namespace_of(pid_t pid);

// The names and inodes of the listening Unix sockets in that process's network namespace.
std::map<std::string, ino_t> listeners_beside(pid_t pid, const std::string& prefix);
bool has_socket(pid_t pid, ino_t inode);

// Enters the process's network namespace. Returns false if this user may not.
bool join_network_of(pid_t pid);
// Runs `ask` in a child that has joined that process's network namespace, and returns its result.
// Returns nothing if this user may not enter the namespace.
std::optional<std::string> in_network_namespace_of(pid_t pid,
                                                   const std::function<std::string()>& ask);

}  // namespace keel::info

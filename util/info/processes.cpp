#include "info/processes.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/handles.h"

namespace keel::info {
namespace {

namespace fs = std::filesystem;

fs::path directory_of(pid_t pid) {
  return "/proc/" + (pid == getpid() ? "self" : std::to_string(pid));
}

// A process may end at any moment, so an error only ends the list.
std::vector<fs::path> entries_of(const fs::path& directory) {
  std::vector<fs::path> entries;
  std::error_code failure;
  for (fs::directory_iterator each(directory, failure);
       !failure && each != fs::directory_iterator(); each.increment(failure))
    entries.push_back(each->path());
  return entries;
}

std::string target_of(const fs::path& link) {
  std::error_code ignored;
  return fs::read_symlink(link, ignored);
}

}  // namespace

// The owner of a rootless container has the right to its network only from inside its user
// namespace.
bool join_network_of(pid_t pid) {
  const UniqueFd network(open((directory_of(pid) / "ns/net").c_str(), O_RDONLY | O_CLOEXEC));
  const UniqueFd users(open((directory_of(pid) / "ns/user").c_str(), O_RDONLY | O_CLOEXEC));
  return setns(network.get(), CLONE_NEWNET) == 0 ||
         (setns(users.get(), CLONE_NEWUSER) == 0 && setns(network.get(), CLONE_NEWNET) == 0);
}

std::vector<pid_t> processes_like(pid_t pid) {
  if (pid != 0) return {pid};
  std::vector<pid_t> all;
  for (const fs::path& entry : entries_of("/proc"))
    if (const pid_t each = std::atoi(entry.filename().c_str())) all.push_back(each);
  return all;
}

pid_t own_view_of(pid_t pid) {
  const std::string status = read_small_file(directory_of(pid) / "status");
  if (status.empty()) throw Error(FI_ENOENT, format("there is no process with PID %d", pid));
  const size_t start = status.find("NSpid:");
  if (start == std::string::npos) return pid;
  return std::atoi(&status[status.find_last_of('\t', status.find('\n', start))]);
}

std::string network_namespace_of(pid_t pid) { return target_of(directory_of(pid) / "ns/net"); }

std::map<std::string, ino_t> listeners_beside(pid_t pid, const std::string& prefix) {
  constexpr const char* kListening = "00010000";
  std::map<std::string, ino_t> listeners;
  std::ifstream table(directory_of(pid) / "net/unix");
  for (std::string line; std::getline(table, line);) {
    std::string ignored;
    std::string flags;
    ino_t inode = 0;
    std::string name;
    std::istringstream(line) >> ignored >> ignored >> ignored >> flags >> ignored >> ignored >>
        inode >> name;
    if (flags == kListening && name.starts_with(prefix) && name.size() < 100)
      listeners[name] = inode;
  }
  return listeners;
}

bool has_socket(pid_t pid, ino_t inode) {
  const std::string wanted = "socket:[" + std::to_string(inode) + "]";
  return std::ranges::any_of(entries_of(directory_of(pid) / "fd"),
                             [&](const fs::path& link) { return target_of(link) == wanted; });
}

std::optional<std::string> in_network_namespace_of(pid_t pid,
                                                   const std::function<std::string()>& ask) {
  int ends[2];
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), "make a socket pair");
  const UniqueFd ours(ends[0]);
  UniqueFd childs(ends[1]);
  keep_on_fork(childs.get());
  const pid_t child = checked(fork(), "fork");
  if (child == 0) {
    try {
      const std::string answer = join_network_of(pid) ? ask() : "";
      send(childs.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
    } catch (const std::exception&) {
      // The parent gets no answer.
    }
    _exit(0);
  }
  childs.reset();
  std::string answer;
  char piece[16 << 10];
  for (ssize_t size = 0; (size = read(ours.get(), piece, sizeof piece)) > 0;)
    answer.append(piece, static_cast<size_t>(size));
  waitpid(child, nullptr, 0);
  return answer.empty() ? std::nullopt : std::optional(answer);
}

}  // namespace keel::info

// What container runtimes do to a process. Each call affects only its caller.
#pragma once

#include <sys/resource.h>
#include <sys/socket.h>

#include <cerrno>
#include <functional>
#include <initializer_list>
#include <string>

namespace keel::test {

// A new user namespace in which the caller is root, and the other namespaces in `flags`. With
// CLONE_NEWPID the call returns in a child that is PID 1, and the caller waits for it.
void enter_namespaces(int flags);
void enter_user_namespace_of(int pid);
// Needs a mount namespace. An empty `size` means the default.
void mount_tmpfs(const std::string& directory, const std::string& size = {});
// From now on these system calls fail, in every thread.
void deny_calls(std::initializer_list<long> numbers, int error = EPERM);
void deny_single_copy();
// Gives up root, if the caller has it.
void become_user(unsigned uid);

// The command must succeed.
void shell(const std::string& command);
void write_file(const std::string& path, const std::string& text);
std::string read_file(const std::string& path);
std::string host_name();
size_t count_entries(const std::string& directory);
// The id of a thread of this process, or 0 if none has that name.
pid_t thread_named(const std::string& name);
size_t resident_bytes();
// The same once the allocator has given back its free pages, which follow its busiest moment.
size_t resident_bytes_in_use();
// Whether a userfaultfd watches the area that holds this address.
bool is_watched(const void* address);
// Runs `work` while two threads map, touch and unmap pages. Count descriptors only outside it,
// since UBSan opens a pipe in a new thread.
void beside_allocating_threads(const std::function<void()>& work);
// A Unix socket with an abstract name. `apply` is bind or connect, and must succeed.
int abstract_socket(const std::string& name, int type,
                    int (*apply)(int, const sockaddr*, socklen_t));

// A number below `count` that no other process of this network namespace has claimed for this
// purpose. It is the caller's, and its children's, until they have ended.
unsigned claim_number(const std::string& purpose, unsigned count);

// Leaves the process this many more descriptors or bytes of address space, until it is destroyed.
class Shortage {
 public:
  Shortage(int resource, size_t spare);
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage() { setrlimit(resource_, &before_); }

 private:
  const int resource_;
  rlimit before_{};
};

// Keeps what the process writes to stderr while it exists.
class CapturedErrors {
 public:
  CapturedErrors();
  CapturedErrors(const CapturedErrors&) = delete;
  CapturedErrors& operator=(const CapturedErrors&) = delete;
  ~CapturedErrors();

  std::string text() const;

 private:
  const int saved_;
  const int file_;
};

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  std::string path;
};

}  // namespace keel::test

// What a forked child must not inherit.
#pragma once

namespace keel {

// A child that kept our sockets would make a dead parent look alive, and one that kept our
// userfaultfd would block the parent's munmap. FD_CLOEXEC covers only children that exec.
void close_on_fork(int fd);
void keep_on_fork(int fd);

// Differs between a process and its children. An object made under another value was inherited,
// has lost its descriptors and must be left alone.
unsigned fork_generation();

// While one exists, another thread's fork waits. A background thread holds one while it works, or
// the child could inherit a lock that is taken, or a descriptor that has yet to be marked.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace keel

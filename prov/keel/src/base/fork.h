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

}  // namespace keel

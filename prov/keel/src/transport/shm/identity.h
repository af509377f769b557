// The facts about a process that decide whether another may copy its memory.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace keel::shm {

// The inode of a namespace such as "user" or "net", or 0 if it cannot be seen. PID 0 is the caller.
uint64_t namespace_of(pid_t pid, const char* kind);

// A numeric field of /proc/PID/status, or -1.
long status_field(pid_t pid, const char* name);

// Whether every thread of the process is stopped or has ended. False if that cannot be seen.
bool is_stopped(pid_t pid) noexcept;

// kernel.yama.ptrace_scope, or -1 without Yama.
int yama_scope();

// Travels in the hello.
struct ProcessFacts {
  uint64_t user_namespace = 0;
  uint8_t dumpable = 0;
  uint8_t single_copy_enabled = 0;
  uint8_t reserved[6] = {};

  static ProcessFacts of_self(bool single_copy_enabled);
};

// Why single copy from this process to a peer is not worth a trial, with the remedy; or nothing.
// `peer_pid` is 0 if the peer has no PID in our namespace.
std::string rule_out_single_copy(const ProcessFacts& self, const ProcessFacts& peer,
                                 pid_t peer_pid);

// Why the kernel answered a copy with `failure`, with the remedy.
std::string explain_refused_copy(const ProcessFacts& peer, int failure);

}  // namespace keel::shm

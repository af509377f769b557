#include "transport/shm/identity.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"

namespace keel::shm {
namespace {

std::string proc_path(pid_t pid, const char* rest) {
  return pid == 0 ? format("/proc/self/%s", rest) : format("/proc/%d/%s", pid, rest);
}

// Permissions never stop a process from copying to itself; only a filter does.
bool call_is_filtered() {
  char byte = 0;
  const iovec self{&byte, 1};
  return process_vm_readv(getpid(), &self, 1, &self, 1, 0) < 0 ||
         process_vm_writev(getpid(), &self, 1, &self, 1, 0) < 0;
}

}  // namespace

uint64_t namespace_of(pid_t pid, const char* kind) {
  struct stat status {};
  return stat((proc_path(pid, "ns/") + kind).c_str(), &status) == 0 ? status.st_ino : 0;
}

long status_field(pid_t pid, const char* name) {
  const std::string status = read_small_file(proc_path(pid, "status"));
  const std::string label = format("\n%s:", name);
  const size_t at = status.find(label);
  return at == std::string::npos ? -1 : std::strtol(&status[at + label.size()], nullptr, 10);
}

bool is_stopped(pid_t pid) noexcept {
  namespace fs = std::filesystem;
  try {
    // A /proc of another PID namespace would show some other process under this number.
    if (pid == 0 || fs::read_symlink("/proc/self") != std::to_string(getpid())) return false;
    for (const fs::path& task : fs::directory_iterator(proc_path(pid, "task"))) {
      const std::string stat = read_small_file(task / "stat");
      const size_t end_of_name = stat.rfind(") ");
      if (end_of_name == std::string::npos || std::strchr("TtZX", stat[end_of_name + 2]) == nullptr)
        return false;
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

int yama_scope() {
  const std::string scope = read_small_file("/proc/sys/kernel/yama/ptrace_scope");
  return scope.empty() ? -1 : scope[0] - '0';
}

ProcessFacts ProcessFacts::of_self(bool single_copy_enabled) {
  ProcessFacts facts;
  facts.user_namespace = namespace_of(0, "user");
  facts.dumpable = prctl(PR_GET_DUMPABLE) == 1 ? 1 : 0;
  facts.single_copy_enabled = single_copy_enabled ? 1 : 0;
  return facts;
}

std::string rule_out_single_copy(const ProcessFacts& self, const ProcessFacts& peer,
                                 pid_t peer_pid) {
  if (self.single_copy_enabled == 0) return "FI_KEEL_SINGLE_COPY is off";
  if (peer.single_copy_enabled == 0) return "the peer's FI_KEEL_SINGLE_COPY is off";
  if (peer_pid == 0)
    return "the peer is in another PID namespace; share one (--pid=host) for single copy";
  return {};
}

std::string explain_refused_copy(const ProcessFacts& peer, int failure) {
  if (call_is_filtered())
    return "a seccomp filter refuses process_vm_readv or process_vm_writev; allow them "
           "(--cap-add SYS_PTRACE) for single copy";
  if (failure == EPERM) {
    const uint64_t own_namespace = namespace_of(0, "user");
    if (own_namespace != 0 && peer.user_namespace != 0 && own_namespace != peer.user_namespace)
      return "the peer is in another user namespace; share one (--userns=host, or apptainer "
             "--sharens) for single copy";
    if (peer.dumpable == 0)
      return "the peer is not dumpable; prctl(PR_SET_DUMPABLE, 1) there allows single copy";
    if (const int scope = yama_scope(); scope > 0)
      return format(
          "Yama ptrace_scope is %d; sysctl kernel.yama.ptrace_scope=0%s allows single copy", scope,
          scope == 3 ? ", set at the next boot," : "");
  }
  return format(
      "the kernel refused to copy the peer's memory (%s); single copy needs the right "
      "to ptrace the peer",
      errno_text(failure).c_str());
}

}  // namespace keel::shm

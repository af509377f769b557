#include "info/peer.h"

#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/path_name.h"
#include "client/endpoint.h"
#include "transport/refusal.h"
#include "transport/shm/identity.h"

namespace keel::info {
namespace {

// Whether both paths can be seen and lead to one file.
bool same_file(const std::string& first, const std::string& second, bool same_device = true) {
  struct stat one {};
  struct stat other {};
  return stat(first.c_str(), &one) == 0 && stat(second.c_str(), &other) == 0 &&
         one.st_ino == other.st_ino && (!same_device || one.st_dev == other.st_dev);
}

std::string single_copy_refusal(pid_t pid, const Settings& settings) {
  struct stat files {};
  stat(format("/proc/%d/status", pid).c_str(), &files);
  shm::ProcessFacts peer;
  peer.single_copy_enabled = 1;
  // The files of a process that is not dumpable belong to root.
  peer.dumpable = files.st_uid == geteuid() ? 1 : 0;
  peer.user_namespace = shm::namespace_of(pid, "user");
  // If the same user cannot read a dumpable process's user namespace, it differs from ours.
  if (peer.user_namespace == 0 && peer.dumpable != 0) peer.user_namespace = UINT64_MAX;
  const auto self = shm::ProcessFacts::of_self(settings.single_copy != SingleCopy::off);
  if (std::string reason = shm::rule_out_single_copy(self, peer, pid); !reason.empty())
    return reason;

  // The kernel checks permission first, so a bad address tests access without reading anything.
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec nowhere{nullptr, 1};
  return process_vm_readv(pid, &local, 1, &nowhere, 1, 0) == 1 || errno == EFAULT
             ? ""
             : shm::explain_refused_copy(peer, errno);
}

}  // namespace

Forecast forecast(pid_t pid, const Settings& settings, fi_keel_path remote_path) {
  const long uid = shm::status_field(pid, "Uid");
  if (uid < 0) throw Error(FI_EINVAL, format("no process with PID %d can be seen from here", pid));
  // Unlike the namespace link, this file can be seen by anyone, and each network has its own.
  const bool same_network =
      same_file("/proc/self/net/unix", format("/proc/%d/net/unix", pid), false);
  const bool same_directory =
      same_file(settings.shm_dir, format("/proc/%d/root", pid) + settings.shm_dir);

  std::string no_shm;
  if (!settings.use_shm) {
    no_shm = "FI_KEEL_TRANSPORTS excludes shm";
  } else if (uid != geteuid()) {
    no_shm = explain(Refusal::other_user).what();
  } else if (!same_network && !same_directory) {
    no_shm = "the peer is in another network namespace and cannot be seen to share " +
             settings.shm_dir + "; mount one directory in both and name it in FI_KEEL_SHM_DIR";
  }
  if (!no_shm.empty()) return {path_name(remote_path), no_shm};

  const std::string met =
      same_network ? "same node and network namespace" : "same node and meeting directory";
  const std::string refusal = single_copy_refusal(pid, settings);
  if (refusal.empty())
    return {path_name(FI_KEEL_PATH_SINGLE_COPY), met + "; the kernel allows copying its memory"};
  return {path_name(FI_KEEL_PATH_SHARED_MEMORY), met + "; no single copy: " + refusal};
}

}  // namespace keel::info

#include "memory/memlock.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "base/range.h"
#include "base/whoami.h"

namespace keel::memory {
namespace {

// CAP_IPC_LOCK counts only in the first user namespace.
bool is_exempt() {
  __user_cap_header_struct request{_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
  return syscall(SYS_capget, &request, sets) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 && is_in_first_user_namespace();
}

}  // namespace

size_t physical_memory() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size(); }

size_t memlock_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur == RLIM_INFINITY || is_exempt() ? SIZE_MAX : limit.rlim_cur;
}

}  // namespace keel::memory

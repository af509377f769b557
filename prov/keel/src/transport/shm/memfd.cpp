#include "transport/shm/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace keel::shm {

UniqueFd create_memory(const char* label, size_t size) {
  // The kernel would answer with SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size)
    throw Error(
        EFBIG,
        format("shared memory of %zu bytes exceeds the file size limit; raise it with ulimit -f",
               size));
  UniqueFd fd(checked(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create a memfd"));
  checked(ftruncate(fd.get(), static_cast<off_t>(size)), "size a memfd");
  checked(fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), "seal a memfd");
  return fd;
}

Mapping map_peer_memory(int fd, size_t size) {
  const int seals = fcntl(fd, F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &status) != 0 ||
      static_cast<size_t>(status.st_size) != size)
    throw Error(FI_EINVAL, "the peer's shared memory is not sealed at the expected size");
  return Mapping::shared(fd, size);
}

}  // namespace keel::shm

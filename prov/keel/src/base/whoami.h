// What tells this process from the others of its job.
#pragma once

#include <sys/stat.h>
#include <sys/types.h>

#include <array>
#include <optional>
#include <span>

namespace keel {

// It allocates nothing, so that a warning about a lack of memory can use it.
struct Whoami {
  Whoami() noexcept;

  // As in "host=a pid=1 rank=0".
  std::array<char, 128> text() const noexcept;

  char host[65] = {};
  pid_t pid;
  // This process's rank, if the launcher has set it.
  std::optional<unsigned> rank;
  // The number of ranks in the job, if the launcher has set it.
  std::optional<unsigned> ranks;
};

// The kernel's first user namespace maps every user, and always has the same inode.
inline bool is_in_first_user_namespace() noexcept {
  constexpr ino_t kInode = 0xEFFFFFFD;
  struct stat own {};
  return stat("/proc/self/ns/user", &own) == 0 && own.st_ino == kInode;
}

// A host's name must stay one word of one line. This also ends it with a null.
void make_printable(std::span<char> name) noexcept;

}  // namespace keel

#include "base/whoami.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace keel {

Whoami::Whoami() noexcept : pid(getpid()) {
  gethostname(host, sizeof host - 1);
  // It must stay one word of one line.
  std::replace_if(
      host, host + std::strlen(host), [](char each) { return each <= ' ' || each > '~'; }, '?');
  // Slurm's comes last: under mpirun it numbers the daemons.
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID",
                           "FLUX_TASK_RANK", "SLURM_PROCID"}) {
    const char* value = std::getenv(name);
    unsigned number = 0;
    if (!rank && value != nullptr &&
        std::from_chars(value, value + std::strlen(value), number).ec == std::errc())
      rank = number;
  }
}

std::array<char, 128> Whoami::text() const noexcept {
  std::array<char, 128> text;
  const int size = std::snprintf(text.data(), text.size(), "host=%s pid=%d", host, pid);
  if (rank) std::snprintf(&text[size], text.size() - size, " rank=%u", *rank);
  return text;
}

}  // namespace keel

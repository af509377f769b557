#include "base/whoami.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace keel {
namespace {

// The value of the first of `variables` that is set to a number.
std::optional<unsigned> number_in(std::initializer_list<const char*> variables) noexcept {
  for (const char* name : variables) {
    const char* value = std::getenv(name);
    unsigned number = 0;
    if (value != nullptr &&
        std::from_chars(value, value + std::strlen(value), number).ec == std::errc())
      return number;
  }
  return {};
}

}  // namespace

void make_printable(std::span<char> name) noexcept {
  name.back() = '\0';
  std::ranges::replace_if(
      name, [](char each) { return each != '\0' && (each <= ' ' || each > '~'); }, '?');
}

// Slurm's variables come last: under mpirun they count the daemons.
Whoami::Whoami() noexcept
    : pid(getpid()),
      rank(number_in({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID",
                      "FLUX_TASK_RANK", "SLURM_PROCID"})),
      ranks(number_in(
          {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "FLUX_JOB_SIZE", "SLURM_STEP_NUM_TASKS"})) {
  gethostname(host, sizeof host - 1);
  make_printable(host);
}

std::array<char, 128> Whoami::text() const noexcept {
  std::array<char, 128> text;
  const int size = std::snprintf(text.data(), text.size(), "host=%s pid=%d", host, pid);
  if (rank) std::snprintf(&text[size], text.size() - size, " rank=%u", *rank);
  return text;
}

}  // namespace keel

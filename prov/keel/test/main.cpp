// keel-unit-tests [long] [PATTERN...]
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "fabtests/harness/runner.h"
#include "memory/userfault.h"
#include "prov/keel/test/groups.h"

int main(int argc, char** argv) {
  using namespace keel::test;
  const bool is_long = argc > 1 && std::strcmp(argv[1], "long") == 0;
  unsigned groups = is_long ? kLongCache : kPlain | kCache;
  // Containers often deny it.
  if (const std::string reason = thrown_by([] { std::make_unique<keel::memory::Userfault>(); });
      !reason.empty()) {
    std::printf("SKIPPED the cache's tests: %s\n", reason.c_str());
    if (std::getenv("CI") != nullptr) return 1;
    groups &= kPlain;
  }
  const int skipped = is_long ? 2 : 1;
  return run_selected("unit", {groups, {argv + skipped, argv + argc}});
}

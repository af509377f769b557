// keel-unit-tests [long] [PATTERN...]
#include <cstring>

#include "fabtests/harness/runner.h"

int main(int argc, char** argv) {
  const bool is_long = argc > 1 && std::strcmp(argv[1], "long") == 0;
  const int skipped = is_long ? 2 : 1;
  return keel::test::run_selected("unit", is_long ? 2 : 1, argc - skipped, argv + skipped);
}

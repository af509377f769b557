// keel-simulation [PATTERN...]
#include "fabtests/harness/runner.h"

int main(int argc, char** argv) {
  return keel::test::run_selected("simulation", 1, argc - 1, argv + 1);
}

// keel-simulation [PATTERN...]
#include <cstdlib>

#include "prov/keel/test/sim/duo.h"

int main(int argc, char** argv) {
  const unsigned groups = std::getenv("KEEL_SEEDS") != nullptr ? 1 : 1 | keel::sim::kLarge;
  return keel::test::run_selected("simulation", {groups, {argv + 1, argv + argc}});
}

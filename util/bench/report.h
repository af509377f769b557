// keel-bench's output.
#pragma once

#include <string>
#include <vector>

#include "bench/suites.h"

namespace keel::bench {

struct Results {
  std::vector<Row> rows;
  std::vector<std::string> contenders;
  // By contender: the path that keel took, or nothing.
  std::vector<std::string> paths;
  // By row, then contender. Negative where a contender cannot do the work.
  std::vector<std::vector<double>> best;
};

void print_table(const Results& results);
void print_json(const Results& results);

}  // namespace keel::bench

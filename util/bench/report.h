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
  // By row, contender and round. Negative where a contender cannot do the work.
  std::vector<std::vector<std::vector<double>>> rounds;
  // Whether a figure is the median of its rounds, not the best.
  bool by_median;
};

void print_table(const Results& results);
void print_json(const Results& results);

}  // namespace keel::bench

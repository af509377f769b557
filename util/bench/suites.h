// What keel-bench can measure.
#pragma once

#include <string>
#include <vector>

namespace keel::bench {

struct Row {
  std::string work;
  // Bytes, or for some work a count.
  size_t size;

  // Whether the figure is a count per message, not a time.
  bool is_count() const { return work.find('/') != std::string::npos; }
  // Whether it is memory, in KiB.
  bool is_memory() const { return work == "resident" || work == "crowd-cost"; }
  // Whether it is a percentage, of which more is better.
  bool is_share() const { return work.starts_with("overlap"); }
  std::string label() const;
};

// Takes a suite's name, or one row as WORK:SIZE. Throws if it is neither.
std::vector<Row> rows_of(const std::string& name);

}  // namespace keel::bench

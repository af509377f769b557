// The job's two tables. Like members share a row, and what is unusual comes first.
#pragma once

#include "info/job/phrases.h"

namespace keel::info::job {

struct Table {
  struct Row {
    std::vector<std::string> cells;
    // The row shows something that a finding is about.
    bool is_marked = false;
  };

  std::vector<std::string> titles;
  // For each column.
  std::vector<bool> is_numeric;
  std::vector<Row> rows{};
  // How many rows did not fit.
  size_t omitted = 0;
};

// One group for each member if `most_groups` allows. Otherwise similar members share a group.
std::vector<Indices> group_members(const Job& job, size_t most_groups);
Table member_table(const Job& job, size_t most_rows);
Table route_table(const Job& job, size_t most_rows);

}  // namespace keel::info::job

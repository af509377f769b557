// The job's two tables. Like members share a row, and what is unusual comes first.
#pragma once

#include "info/job/phrases.h"

namespace keel::info::job {

struct Table {
  struct Row {
    std::vector<std::string> cells;
    // It has what the findings are about.
    bool is_marked = false;
  };

  std::vector<std::string> titles;
  // For each column.
  std::vector<bool> is_numeric;
  std::vector<Row> rows{};
  // The rows that have no room.
  size_t omitted = 0;
};

// One for each member if they are so few, and otherwise those in the same condition together.
std::vector<Indices> group_members(const Job& job, size_t most_groups);
Table member_table(const Job& job, size_t most_rows);
Table route_table(const Job& job, size_t most_rows);

}  // namespace keel::info::job

#include "info/job/groups.h"
#include "info/job/output.h"

namespace keel::info::job {
namespace {

std::string styled(const std::string& line, const char* style, bool is_on) {
  return is_on ? format("\033[%sm%s\033[m\n", style, line.c_str()) : line + "\n";
}

std::string wrapped(std::string text, size_t columns) {
  for (size_t start = 0; text.size() - start > columns;) {
    const size_t space = text.rfind(' ', start + columns);
    if (space == std::string::npos || space <= start + 1) break;
    text.replace(space, 1, "\n  ");
    start = space + 1;
  }
  return text;
}

std::string text_of(const Table& table, bool has_colour) {
  std::vector<int> widths;
  for (size_t column = 0; column < table.titles.size(); ++column) {
    size_t width = table.titles[column].size();
    for (const Table::Row& row : table.rows) width = std::max(width, row.cells[column].size());
    widths.push_back(static_cast<int>(width));
  }
  const auto line_of = [&](const std::vector<std::string>& cells) {
    std::string line;
    for (size_t column = 0; column < cells.size(); ++column)
      line += format("%*s  ", table.is_numeric[column] ? widths[column] : -widths[column],
                     cells[column].c_str());
    return line.substr(0, line.find_last_not_of(' ') + 1);
  };
  std::string text = styled(line_of(table.titles), "7", has_colour);
  for (const Table::Row& row : table.rows)
    text += styled(line_of(row.cells), "1;31", has_colour && row.is_marked);
  return table.omitted != 0 ? text + format("and %zu more\n", table.omitted) : text;
}

}  // namespace

std::string title_of(const Job& job) {
  const size_t count = job.members.size();
  return format(
      "%zu %s%s%s on %zu host%s", count,
      job.has_ranks ? (count == 1 ? "rank" : "ranks") : (count == 1 ? "process" : "processes"),
      job.mpi != inspect::Mpi::unknown ? " of " : "", inspect::name_of(job.mpi), job.host_count,
      job.host_count == 1 ? "" : "s");
}

std::string as_text(const Job& job, const Diagnosis& diagnosis, const Screen& screen) {
  std::string text;
  for (const Finding& finding : diagnosis.findings)
    text += styled(wrapped(finding.text, screen.columns), "1", screen.has_colour);
  for (const std::string& note : diagnosis.notes)
    text += wrapped("note: " + note, screen.columns) + "\n";
  constexpr size_t kFrameRows = 7;
  constexpr size_t kLeastRows = 6;
  const size_t taken = kFrameRows + static_cast<size_t>(std::ranges::count(text, '\n'));
  const size_t room = std::max(screen.rows, taken + kLeastRows) - taken;
  const Table members = member_table(job, room - std::min(job.routes.size(), room / 3));
  text += "\n" + title_of(job) + "\n" + text_of(members, screen.has_colour);
  if (!job.routes.empty())
    text += "\n" + text_of(route_table(job, room - members.rows.size()), screen.has_colour);
  return text;
}

}  // namespace keel::info::job

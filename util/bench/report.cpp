#include "bench/report.h"

#include <rdma/fabric.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

namespace keel::bench {
namespace {

double figure_of(const Results& results, std::vector<double> rounds, bool is_share = false) {
  std::sort(rounds.begin(), rounds.end());
  return rounds[results.by_median ? rounds.size() / 2 : is_share ? rounds.size() - 1 : 0];
}

// The first contender's time over the best of the others', or a negative number. Medians are
// taken of each round's ratio, because the machine changes more between rounds than within one.
double ratio_of(const Results& results, size_t row) {
  const std::vector<double>& own = results.rounds[row][0];
  double worst = -1;
  if (results.rows[row].is_share()) return worst;
  for (size_t contender = 1; contender < results.contenders.size(); ++contender) {
    const std::vector<double>& rival = results.rounds[row][contender];
    if (own[0] <= 0 || rival[0] <= 0) continue;
    std::vector<double> ratios(own.size());
    std::transform(own.begin(), own.end(), rival.begin(), ratios.begin(), std::divides());
    worst =
        std::max(worst, results.by_median ? figure_of(results, ratios)
                                          : figure_of(results, own) / figure_of(results, rival));
  }
  return worst;
}

std::string cell(const Row& row, double figure) {
  char text[64] = "-";
  if (figure < 0) return text;
  const auto size = static_cast<double>(row.size);
  if (row.is_count()) {
    std::snprintf(text, sizeof text, "%.3f", figure);
  } else if (row.work == "window" && row.size <= 1024) {
    std::snprintf(text, sizeof text, "%.1f (%.3g M/s)", figure, 1000 / figure);
  } else if (row.work == "window" ||
             (row.size >= 4 << 20 &&
              (row.work == "pingpong" || row.work == "read" || row.work == "write"))) {
    std::snprintf(text, sizeof text, "%.0f (%.3g GB/s)", figure, size / figure);
  } else {
    std::snprintf(text, sizeof text, "%.*f", figure < 1000 ? 1 : 0, figure);
  }
  return text;
}

std::string library_version() {
  const uint32_t version = fi_version();
  return std::to_string(FI_MAJOR(version)) + "." + std::to_string(FI_MINOR(version));
}

}  // namespace

void print_table(const Results& results) {
  std::vector<std::vector<std::string>> lines{{"nanoseconds per operation"}};
  lines[0].insert(lines[0].end(), results.contenders.begin(), results.contenders.end());
  if (results.contenders.size() > 1) lines[0].emplace_back("ratio");
  for (size_t r = 0; r < results.rows.size(); ++r) {
    std::vector<std::string>& line = lines.emplace_back(1, results.rows[r].label());
    for (const auto& rounds : results.rounds[r])
      line.push_back(cell(results.rows[r], figure_of(results, rounds, results.rows[r].is_share())));
    char ratio[32] = "-";
    if (const double value = ratio_of(results, r); value > 0)
      std::snprintf(ratio, sizeof ratio, "%.2f", value);
    if (results.contenders.size() > 1) line.emplace_back(ratio);
  }
  std::vector<int> widths(lines[0].size());
  for (const auto& line : lines)
    for (size_t i = 0; i < line.size(); ++i)
      widths[i] = std::max(widths[i], static_cast<int>(line[i].size()));
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i)
      std::printf("%*s", i == 0 ? -widths[i] : widths[i] + 3, line[i].c_str());
    std::printf("\n");
  }
  std::printf("libfabric %s\n", library_version().c_str());
  for (size_t i = 0; i < results.paths.size(); ++i)
    if (!results.paths[i].empty())
      std::printf("%s: %s\n", results.contenders[i].c_str(), results.paths[i].c_str());
}

void print_json(const Results& results) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](double figure) { return figure < 0 ? Json() : Json(figure); };
  Json rows = Json::array();
  for (size_t r = 0; r < results.rows.size(); ++r) {
    const Row& row = results.rows[r];
    Json figures = Json::array();
    Json every_round = Json::array();
    for (const auto& rounds : results.rounds[r]) {
      figures.push_back(or_null(figure_of(results, rounds, row.is_share())));
      every_round.push_back(rounds[0] < 0 ? Json() : Json(rounds));
    }
    rows.push_back({{"work", row.work},
                    {"size", row.size},
                    {"label", row.label()},
                    {"unit", row.is_count()    ? "count"
                             : row.is_memory() ? "KiB"
                             : row.is_share()  ? "%"
                                               : "ns"},
                    {"figures", figures},
                    {"ratio", or_null(ratio_of(results, r))},
                    {"rounds", every_round}});
  }
  const Json all = {{"libfabric", library_version()},
                    {"contenders", results.contenders},
                    {"paths", results.paths},
                    {"rows", rows}};
  std::printf("%s\n", all.dump(2, ' ', false, Json::error_handler_t::replace).c_str());
}

}  // namespace keel::bench

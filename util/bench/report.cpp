#include "bench/report.h"

#include <rdma/fabric.h>

#include <cstdio>
#include <nlohmann/json.hpp>

namespace keel::bench {
namespace {

// The first contender's time over the best of the others', or a negative number.
double ratio_of(const std::vector<double>& figures) {
  double rival = -1;
  for (size_t i = 1; i < figures.size(); ++i)
    if (figures[i] > 0 && (rival < 0 || figures[i] < rival)) rival = figures[i];
  return figures[0] > 0 && rival > 0 ? figures[0] / rival : -1;
}

std::string cell(const Row& row, double figure) {
  char text[64] = "-";
  if (figure < 0) return text;
  const auto size = static_cast<double>(row.size);
  if (row.is_count()) {
    std::snprintf(text, sizeof text, "%.3f", figure);
  } else if (row.work == "window" && row.size <= 1024) {
    std::snprintf(text, sizeof text, "%.1f (%.3g M/s)", figure, 1000 / figure);
  } else if (row.work == "window") {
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
    for (const double figure : results.best[r]) line.push_back(cell(results.rows[r], figure));
    char ratio[32] = "-";
    if (const double value = ratio_of(results.best[r]); value > 0)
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
    for (const double figure : results.best[r]) figures.push_back(or_null(figure));
    rows.push_back({{"work", row.work},
                    {"size", row.size},
                    {"label", row.label()},
                    {"unit", row.is_count() ? "count" : "ns"},
                    {"figures", figures},
                    {"ratio", or_null(ratio_of(results.best[r]))}});
  }
  const Json all = {{"libfabric", library_version()},
                    {"contenders", results.contenders},
                    {"paths", results.paths},
                    {"rows", rows}};
  std::printf("%s\n", all.dump(2, ' ', false, Json::error_handler_t::replace).c_str());
}

}  // namespace keel::bench

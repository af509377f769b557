// One page with no script, and nothing to fetch.
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <numbers>

#include "info/job/groups.h"
#include "info/job/output.h"

namespace keel::info::job {
namespace {

constexpr size_t kMostCells = 128;
constexpr size_t kMostNodes = 32;
constexpr size_t kMostPageRows = 64;

constexpr const char* kPageStart = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 68em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.4em 0 .3em }
.finding { border-left: 4px solid #c0392b; background: #fbf1ef; padding: .4em .8em; margin: .4em 0 }
.finding.none { border-color: #2e7d4f; background: #eff7f2 }
.note, figcaption { color: #566070 }
.figures { display: flex; flex-wrap: wrap; gap: 0 2em } figure { flex: 1 1 24em; margin: 0 }
svg { width: 100%; font-size: 13px } svg text { fill: #1c2430; dominant-baseline: middle }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .2em .7em; border-bottom: 1px solid #dde2e8 }
th { font-size: .8em; color: #566070 } .number { text-align: right; white-space: nowrap }
.marked { color: #c0392b; font-weight: 600 }
</style>
)";

std::string escaped(std::string text) {
  for (const auto& [character, entity] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}})
    boost::replace_all(text, character, entity);
  return text;
}

std::string element(const char* name, const std::string& text, const char* classes = "") {
  return format("<%s class=\"%s\">", name, classes) + escaped(text) + format("</%s>", name);
}

std::string label_at(double x, double y, const char* anchor, const std::string& text) {
  return format(R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
                escaped(text).c_str());
}

std::string figure(const char* title, const std::string& drawing, const std::string& caption) {
  return "<figure>" + element("h2", title) +
         format(R"(<svg viewBox="0 0 520 520" role="img" aria-label="%s">)", title) + drawing +
         "</svg>" + element("figcaption", caption) + "</figure>\n";
}

// From pale to deep blue.
std::string shade_of(double depth) {
  const auto between = [&](double pale, double deep) {
    return std::lround(std::lerp(pale, deep, depth));
  };
  return format("#%02lx%02lx%02lx", between(214, 8), between(230, 48), between(246, 107));
}

// A large job's cells are blocks of neighbouring ranks.
std::string heat_map(const Job& job) {
  constexpr double kMargin = 50;
  constexpr double kSide = 420;
  const size_t count = job.members.size();
  const size_t block = (count + kMostCells - 1) / kMostCells;
  const size_t cells = (count + block - 1) / block;
  const double cell = kSide / static_cast<double>(cells);
  const auto edge = [&](size_t place) { return kMargin + cell * static_cast<double>(place); };
  const auto members_in = [&](size_t place) {
    Indices members;
    for (Index each = place * block; each < std::min(count, (place + 1) * block); ++each)
      members.push_back(each);
    return members;
  };

  std::map<std::pair<size_t, size_t>, double> bytes;
  for (Index from = 0; from < count; ++from)
    for (const auto& [to, flow] : job.members[from].sent_to)
      bytes[{from / block, to / block}] += static_cast<double>(flow.bytes);
  double most = 1;
  double least = INFINITY;
  for (const auto& [place, sum] : bytes) most = std::max(most, sum), least = std::min(least, sum);
  // The scale spans a factor of ten at least, so that even traffic looks even.
  least = std::max(std::min(least, most / 10), 0.1);

  std::string drawing =
      format(R"(<rect x="%g" y="%g" width="%g" height="%g" fill="#f6f7f9" stroke="#dde2e8"/>)",
             kMargin, kMargin, kSide, kSide);
  for (const auto& [place, sum] : bytes)
    drawing += format(
        R"(<rect x="%.2f" y="%.2f" width="%.2f" height="%.2f" fill="%s" shape-rendering="crispEdges"><title>%s</title></rect>)"
        "\n",
        edge(place.second), edge(place.first), cell, cell,
        shade_of(std::log(std::max(sum, least) / least) / std::log(most / least)).c_str(),
        escaped(name_of(job, members_in(place.first)) + " to " +
                name_of(job, members_in(place.second)) + ": " + bytes_text(sum))
            .c_str());
  for (size_t place = 0; place < cells; place += cells <= 16 ? 1 : (cells + 7) / 8) {
    const std::string number = ranges_of(job, {place * block});
    drawing += label_at(edge(place) + cell / 2, kMargin - 12, "middle", number) +
               label_at(kMargin - 6, edge(place) + cell / 2, "end", number);
  }
  drawing += label_at(kMargin + kSide / 2, 14, "middle", "to") +
             label_at(0, kMargin - 12, "start", "from");
  for (int step = 0; step < 20; ++step)
    drawing += format(R"(<rect x="%d" y="488" width="10.5" height="14" fill="%s"/>)",
                      160 + 10 * step, shade_of(step / 19.0).c_str());
  drawing +=
      label_at(152, 496, "end", bytes_text(least)) + label_at(368, 496, "start", bytes_text(most));
  return figure("Traffic", drawing,
                "Bytes since the job began, on a logarithmic scale." +
                    (block > 1 ? format(" Each row and column is a block of %zu.", block) : ""));
}

const char* colour_of(const Member& member) {
  return member.state == State::deadlocked ? "#f0a39a"
         : member.is_late || (member.state >= State::dead && member.state <= State::away)
             ? "#f5c56b"
         : member.state == State::waiting ? "#bcd6f0"
                                          : "#bfe3cc";
}

// The nodes stand in a circle.
std::string wait_graph(const Job& job) {
  const std::vector<Indices> groups = group_members(job, kMostNodes);
  const double radius = groups.size() == 1 ? 0 : groups.size() == job.members.size() ? 210 : 150;
  const double size = std::min(26.0, 480 / static_cast<double>(groups.size()));
  const auto point_of = [&](size_t group, double distance) {
    const double angle =
        2 * std::numbers::pi * static_cast<double>(group) / static_cast<double>(groups.size());
    return std::pair(260 + distance * std::sin(angle), 260 - distance * std::cos(angle));
  };
  std::vector<size_t> group_of(job.members.size());
  for (size_t group = 0; group < groups.size(); ++group)
    for (const Index each : groups[group]) group_of[each] = group;
  std::map<std::pair<size_t, size_t>, double> waits;
  for (Index each = 0; each < job.members.size(); ++each)
    if (const auto& shares = job.members[each].shares)
      for (const auto& [other, share] : shares->waiting_for) {
        double& longest = waits[{group_of[each], group_of[other]}];
        longest = std::max(longest, share);
      }

  std::string drawing =
      R"(<defs><marker id="tip" viewBox="0 0 10 10" refX="6" refY="5" markerWidth="14" markerHeight="14" )"
      R"(markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L10 5L0 10z" fill="#566070"/></marker></defs>)";
  for (const auto& [ends, share] : waits) {
    if (share < 0.02) continue;
    const auto [x0, y0] = point_of(ends.first, radius);
    const auto [x1, y1] = point_of(ends.second, radius);
    // An arrow bends, so that the opposite one does not cover it. A wait within a group is a loop.
    const double length = std::hypot(x1 - x0, y1 - y0);
    const double dx = length > 0 ? (x1 - x0) / length : 0;
    const double dy = length > 0 ? (y1 - y0) / length : 0;
    const std::string path =
        length > 0 ? format("M%.1f %.1fQ%.1f %.1f %.1f %.1f", x0 + dx * size, y0 + dy * size,
                            (x0 + x1) / 2 + dy * length / 8, (y0 + y1) / 2 - dx * length / 8,
                            x1 - dx * (size + 6), y1 - dy * (size + 6))
                   : format("M%.1f %.1fc50 -50 50 50 6 8", x0 + size, y0);
    drawing += format(
        R"svg(<path d="%s" fill="none" stroke="#566070" stroke-width="%.1f" marker-end="url(#tip)"><title>%s</title></path>)svg"
        "\n",
        path.c_str(), 1 + 3 * share,
        escaped(name_of(job, groups[ends.first]) + " for " + name_of(job, groups[ends.second]) +
                ": " + percent_text(share) + " of the time")
            .c_str());
  }
  for (size_t group = 0; group < groups.size(); ++group) {
    const auto [x, y] = point_of(group, radius);
    const Member& first = job.members[groups[group].front()];
    drawing += format(
        R"(<circle cx="%.1f" cy="%.1f" r="%.1f" fill="%s" stroke="#566070"><title>%s</title></circle>)",
        x, y, size, colour_of(first),
        escaped(full_name_of(job, groups[group]) + ": " + name_of(first.state)).c_str());
    const auto [label_x, label_y] =
        point_of(group, groups[group].size() == 1 ? radius : radius + size + 24);
    drawing += label_at(label_x, label_y, "middle", ranges_of(job, groups[group], 2)) + "\n";
  }
  return figure(
      "Waits", drawing,
      "An arrow leads to whom one has waited for in the last second, and is thicker for a "
      "longer wait. Red is deadlocked, amber late, away or silent, blue waiting, and green at "
      "work.");
}

std::string html_of(const Table& table) {
  const auto cells_of = [&](const char* name, const std::vector<std::string>& cells) {
    std::string html;
    for (size_t column = 0; column < cells.size(); ++column)
      html += element(name, cells[column], table.is_numeric[column] ? "number" : "");
    return html + "</tr>\n";
  };
  std::string html = "<table><tr>" + cells_of("th", table.titles);
  for (const Table::Row& row : table.rows)
    html += (row.is_marked ? R"(<tr class="marked">)" : "<tr>") + cells_of("td", row.cells);
  return html + "</table>\n" +
         (table.omitted != 0 ? element("p", format("and %zu more", table.omitted), "note") : "");
}

}  // namespace

std::string as_html(const Job& job, const Diagnosis& diagnosis) {
  std::string html = kPageStart + element("title", "keel: " + title_of(job)) + "</head><body>\n" +
                     element("h1", title_of(job)) + "\n";
  for (const Finding& finding : diagnosis.findings)
    html += element("p", finding.text, format("finding %s", finding.kind).c_str()) + "\n";
  for (const std::string& note : diagnosis.notes)
    html += element("p", "Note: " + note, "note") + "\n";
  html += R"(<div class="figures">)" + heat_map(job) + wait_graph(job) + "</div>\n" +
          element("h2", job.has_ranks ? "Ranks" : "Processes") +
          html_of(member_table(job, kMostPageRows));
  if (!job.routes.empty())
    html += element("h2", "Hosts") + html_of(route_table(job, kMostPageRows));
  return html + "</body></html>\n";
}

}  // namespace keel::info::job

#include "bench/suites.h"

#include <algorithm>
#include <stdexcept>

#include "base/words.h"

namespace keel::bench {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

struct Work {
  const char* name;
  // The size replaces the mark: '#' as a count, '@' as bytes.
  const char* label;
  size_t least;
  size_t most;
};

constexpr Work kWorks[] = {
    {"pingpong", "ping-pong, @", 0, 1024 * kMiB},
    {"touched", "ping-pong, written and read, @", 64, 1024 * kMiB},
    {"reused", "ping-pong within reused arrays, @", 64 * kKiB, 1024 * kMiB},
    {"probed", "ping-pong, probed first, @", 0, 1024 * kMiB},
    {"pieces", "ping-pong, in two pieces, @", 65, 1024 * kMiB},
    {"counters", "ping-pong, by counters, @", 0, 1024 * kMiB},
    {"blocking", "ping-pong, by blocking reads, @", 0, 1024 * kMiB},
    {"late-window", "windows of 64, unexpected, @", 0, 1024 * kMiB},
    {"multi-receive", "windows of 64, multi-receive, @", 1, 16 * kMiB},
    {"read-window", "windows of 64 RMA reads, @", 1, 1024 * kMiB},
    {"write-window", "windows of 64 RMA writes, @", 1, 1024 * kMiB},
    {"fetch-add-window", "windows of 64 fetch-and-adds, @", 8, 8},
    {"exchange", "an exchange beside 60 ms of computing, @", 1, 1024 * kMiB},
    {"swap", "both write, swap and read, @", 64, 1024 * kMiB},
    {"fresh", "the same in new pages, @", 64, 1024 * kMiB},
    {"delivered", "ping-pong, FI_DELIVERY_COMPLETE, @", 0, 1024 * kMiB},
    {"delivered-window", "windows of 64, FI_DELIVERY_COMPLETE, @", 0, 1024 * kMiB},
    {"strided", "ping-pong, every other 64 B, @", 64, 512 * kMiB},
    {"barrier", "barrier", 0, 0},
    {"allreduce", "allreduce, @", 8, 1024 * kMiB},
    {"alltoall", "alltoall, blocks of @", 64, 16 * kMiB},
    {"resident", "resident KiB of a rank", 0, 0},
    {"window", "windows of 64, @", 0, 1024 * kMiB},
    {"reverse", "# receives matched in reverse", 1, 1000},
    {"read", "RMA read, @", 1, 1024 * kMiB},
    {"write", "RMA write, @", 1, 1024 * kMiB},
    {"fetch-add", "fetch-and-add, @", 8, 8},
    {"busy-read", "RMA read, target computing, @", 1, 1024 * kMiB},
    {"busy-write", "RMA write, target computing, @", 1, 1024 * kMiB},
    {"busy-fetch-add", "fetch-and-add, target computing, @", 8, 8},
    {"overlap-send", "% of a send hidden by computing, @", 1, 1024 * kMiB},
    {"overlap-receive", "% of a receive hidden by computing, @", 1, 1024 * kMiB},
    {"checked", "every operation once, checked, @", 0, 1024 * kMiB},
    {"posted", "match among # receives", 1, kMiB},
    {"posted-any-source", "match among # any-source receives", 1, kMiB},
    {"posted-any-tag", "match among # any-tag receives", 1, kMiB},
    {"unexpected", "match among # unexpected", 1, kMiB},
    {"unexpected-any-source", "any-source match among # unexpected", 1, kMiB},
    {"unexpected-any-tag", "any-tag match among # unexpected", 1, kMiB},
    {"idle-peers", "ping-pong, 8 B, with # idle peers", 0, 4096},
    {"token-ring", "token hop, # ranks on 2 cores", 2, 64},
    {"threads-apart", "8 B to self, # threads, a domain each", 1, 64},
    {"threads-together", "8 B to self, # threads, one domain", 1, 64},
    {"crowd-cost", "KiB of a rank among #, all to all", 2, 256},
    {"bare-line", "a bare cache line, one way", 0, 0},
    {"bare-socket", "a bare socket, one way, @", 1, 1024 * kMiB},
    {"lifetime", "open, first message and close", 0, 0},
    {"cache-hit", "validated cache hit, # entries", 1, kMiB},
};

const Work* find_work(const std::string& name) {
  const Work* work = std::find_if(std::begin(kWorks), std::end(kWorks),
                                  [&](const Work& each) { return name == each.name; });
  return work != std::end(kWorks) ? work : nullptr;
}

std::string bytes_text(size_t size) {
  if (size != 0 && size % kMiB == 0) return std::to_string(size / kMiB) + " MiB";
  if (size != 0 && size % kKiB == 0) return std::to_string(size / kKiB) + " KiB";
  return std::to_string(size) + " B";
}

std::vector<Row> sizes() {
  std::vector<Row> rows;
  for (size_t size = 8; size <= 4 * kMiB; size *= 2) rows.push_back({"pingpong", size});
  return rows;
}

// Just above each power of two is where a change of protocol would show.
std::vector<Row> steps() {
  std::vector<Row> rows;
  for (size_t size = 32; size <= kMiB; size *= 2)
    rows.insert(rows.end(), {{"pingpong", size + 1}, {"pingpong", 2 * size}});
  return rows;
}

// From 33 B to 100 MB, each about twice the last, and none a power of two.
std::vector<Row> odd() {
  std::vector<Row> rows;
  for (size_t size = 100'000'000; size >= 33; size = size * 100 / 203)
    rows.insert(rows.begin(), {"pingpong", size});
  return rows;
}

// Both sides of each power of two.
std::vector<Row> every(size_t largest) {
  std::vector<Row> rows{{"checked", 0}};
  for (size_t power = 2; power <= largest; power *= 2)
    for (const size_t size : {power - 1, power, power + 1})
      if (size > rows.back().size) rows.push_back({"checked", size});
  return rows;
}

std::vector<Row> scale() {
  std::vector<Row> rows;
  for (const Work& work : kWorks)
    if (const std::string name = work.name;
        name.starts_with("posted") || name.starts_with("unexpected"))
      rows.insert(rows.end(), {{name, 10}, {name, 100000}});
  rows.insert(rows.end(), {{"idle-peers", 0},
                           {"idle-peers", 256},
                           {"token-ring", 8},
                           {"threads-apart", 2},
                           {"threads-together", 2},
                           {"lifetime", 0}});
  return rows;
}

}  // namespace

std::string Row::label() const {
  if (is_count())
    return work.substr(0, work.find('/')) +
           " per send: " + Row{work.substr(work.find('/') + 1), size}.label();
  std::string text = find_work(work)->label;
  if (const size_t mark = text.find_first_of("#@"); mark != std::string::npos)
    text.replace(mark, 1, text[mark] == '#' ? std::to_string(size) : bytes_text(size));
  return text;
}

std::vector<Row> rows_of(const std::string& name) {
  if (name == "quick") return {{"pingpong", 8}, {"window", 8}, {"window", kMiB}};
  if (name == "table")
    return {{"pingpong", 8},    {"pingpong", kKiB},     {"pingpong", 16 * kKiB},
            {"pingpong", kMiB}, {"touched", 64 * kKiB}, {"touched", 4 * kMiB},
            {"window", 8},      {"window", kMiB},       {"reverse", 1000},
            {"read", 8},        {"write", kMiB},        {"fetch-add", 8}};
  if (name == "calls")
    return {
        {"window", 100},        {"probed", 8},      {"probed", 10000},     {"late-window", 8},
        {"late-window", 3000},  {"pieces", 200},    {"pieces", 200000},    {"write-window", 8},
        {"write-window", 3000}, {"read-window", 8}, {"read-window", 3000}, {"fetch-add-window", 8},
        {"multi-receive", 100}, {"counters", 8},    {"blocking", 8},       {"delivered", 8}};
  if (name == "odd") return odd();
  if (name == "mpi")
    return {{"pingpong", 8},         {"pingpong", kKiB},
            {"pingpong", 16 * kKiB}, {"pingpong", kMiB},
            {"reused", 512 * kKiB},  {"reused", 2 * kMiB},
            {"reused", 8 * kMiB},    {"touched", 64 * kKiB},
            {"touched", 4 * kMiB},   {"window", 8},
            {"window", kMiB},        {"reverse", 1000},
            {"barrier", 0},          {"allreduce", 8},
            {"allreduce", kMiB},     {"swap", 512},
            {"swap", 16 * kKiB},     {"swap", kMiB},
            {"alltoall", 32 * kKiB}, {"strided", 64 * kKiB},
            {"fresh", kMiB},         {"write", 8},
            {"write", 64 * kKiB},    {"read", 8},
            {"read", 64 * kKiB},     {"fetch-add", 8}};
  if (name == "crowd")
    return {{"token-ring", 24}, {"allreduce", 8}, {"alltoall", 32 * kKiB}, {"resident", 0}};
  if (name == "busy")
    return {{"busy-write", 8},
            {"busy-read", 8},
            {"busy-fetch-add", 8},
            {"overlap-send", 4 * kMiB},
            {"overlap-receive", 4 * kMiB}};
  if (name == "sizes") return sizes();
  if (name == "steps") return steps();
  if (name == "every") return every(16 * kMiB);
  if (const auto largest = parse_size(name.starts_with("every:") ? name.substr(6) : ""))
    return every(std::min(*largest, 1024 * kMiB));
  if (name == "scale") return scale();
  if (name == "cache") return {{"cache-hit", 100}, {"cache-hit", 10000}};
  if (name == "rails")
    return {{"pingpong", 4 * kMiB},   {"write", 4 * kMiB}, {"read", 4 * kMiB},
            {"swap", 4 * kMiB},       {"window", 300'000}, {"pingpong", 300'000},
            {"pingpong", 20'000'000}, {"pingpong", 8}};
  if (name == "verbs")
    return {{"pingpong", 8},
            {"window", 8},
            {"pingpong", 64 * kKiB},
            {"pingpong", kMiB},
            {"verbs_sends/window", 8},
            {"verbs_inline_sends/window", 8},
            {"verbs_signalled_sends/window", 8}};

  const size_t colon = name.find(':');
  const Work* work = find_work(name.substr(0, colon));
  if (work == nullptr || colon == std::string::npos)
    throw std::runtime_error(
        "\"" + name +
        "\" is not quick, table, calls, mpi, crowd, busy, sizes, steps, odd, every, "
        "scale, cache, rails, verbs or WORK:SIZE");
  const std::optional<size_t> size = parse_size(name.substr(colon + 1));
  if (!size || *size < work->least || *size > work->most)
    throw std::runtime_error("the size in \"" + name + "\" must be from " +
                             std::to_string(work->least) + " to " + std::to_string(work->most));
  return {{work->name, *size}};
}

}  // namespace keel::bench

#include "fabtests/harness/runner.h"

#include <chrono>
#include <csetjmp>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <vector>

extern "C" {
#include <cmocka.h>
}
#undef fail

namespace keel::test {
namespace {

struct Case {
  const char* name;
  unsigned groups;
  void (*body)();
};

std::vector<Case>& cases() {
  static std::vector<Case> all;
  return all;
}

// cmocka leaves by longjmp, so nothing with a destructor is alive when it is told.
void run_case(void** state) {
  static char problem[4096];
  const auto start = std::chrono::steady_clock::now();
  std::snprintf(problem, sizeof problem, "%s", thrown_by(static_cast<Case*>(*state)->body).c_str());
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (seconds > 2) print_message("[          ] %.0f s\n", seconds);
  if (problem[0] == '\0') return;
  print_error("%s\n", problem);
  _fail(__FILE__, __LINE__);
}

}  // namespace

Declaration::Declaration(const char* name, unsigned groups, void (*body)()) noexcept {
  cases().push_back({name, groups, body});
}

size_t at_scale(size_t usual, size_t full) {
  const char* all = std::getenv("KEEL_TEST_ALL");
  return all != nullptr && *all != '\0' ? full : usual;
}

void fail(const char* file, int line, const std::string& what) {
  throw std::runtime_error(std::string(std::strrchr(file, '/') + 1) + ":" + std::to_string(line) +
                           ": " + what);
}

int run_selected(const char* title, unsigned groups, int pattern_count, char** patterns) {
  std::vector<CMUnitTest> chosen;
  for (Case& each : cases()) {
    // The last pattern that fits decides, and one that begins with a minus leaves tests out.
    bool named = pattern_count == 0 || patterns[0][0] == '-';
    for (int i = 0; i < pattern_count; ++i) {
      const bool excludes = patterns[i][0] == '-';
      if (std::strstr(each.name, patterns[i] + (excludes ? 1 : 0)) != nullptr) named = !excludes;
    }
    if (named && (each.groups & groups) != 0)
      chosen.push_back({each.name, run_case, nullptr, nullptr, &each});
  }
  if (chosen.empty()) {
    std::fputs("no test was selected\n", stderr);
    return 1;
  }
  return _cmocka_run_group_tests(title, chosen.data(), chosen.size(), nullptr, nullptr) == 0 ? 0
                                                                                             : 1;
}

}  // namespace keel::test

#include "fabtests/harness/runner.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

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

#include "fabtests/harness/sandbox.h"

namespace keel::test {
namespace {

struct Case {
  const char* name;
  const char* file;
  unsigned groups;
  void (*body)();
  // For a test that has been started beside others: its process, and all that it writes.
  pid_t process = 0;
  int output = -1;
};

std::vector<Case>& cases() {
  static std::vector<Case> all;
  return all;
}

void start_aside(Case& test) {
  test.output = memfd_create(test.name, MFD_CLOEXEC);
  test.process = fork();
  CHECK(test.output >= 0 && test.process >= 0);
  if (test.process != 0) return;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(test.output, stream);
  const std::string problem = thrown_by(test.body);
  if (!problem.empty()) std::printf("%s\n", problem.c_str());
  std::fflush(nullptr);
  _exit(problem.empty() ? 0 : 1);
}

// The jobs that the test runs have their own deadlines.
void await_end(const Case& test) {
  int status = 0;
  CHECK(waitpid(test.process, &status, 0) == test.process);
  std::fputs(read_file("/proc/self/fd/" + std::to_string(test.output)).c_str(), stdout);
  close(test.output);
  CHECK_EQ(status, 0);
}

const char* file_name(const char* path) { return std::strrchr(path, '/') + 1; }

// The last pattern that fits decides, and one that begins with a minus leaves tests out.
bool is_named(const Case& test, std::span<char*> patterns) {
  bool named = patterns.empty() || patterns[0][0] == '-';
  for (const char* pattern : patterns) {
    const bool excludes = pattern[0] == '-';
    const char* part = pattern + (excludes ? 1 : 0);
    if (std::strstr(test.name, part) != nullptr || std::strcmp(file_name(test.file), part) == 0)
      named = !excludes;
  }
  return named;
}

// cmocka leaves by longjmp, so nothing with a destructor is alive when it is told.
void run_case(void** state) {
  static char problem[4096];
  const auto start = std::chrono::steady_clock::now();
  const Case& test = *static_cast<Case*>(*state);
  std::snprintf(problem, sizeof problem, "%s",
                thrown_by([&] { test.process != 0 ? await_end(test) : test.body(); }).c_str());
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (seconds > 2) print_message("[          ] %.0f s\n", seconds);
  if (problem[0] == '\0') return;
  print_error("%s\n", problem);
  _fail(__FILE__, __LINE__);
}

}  // namespace

Declaration::Declaration(const char* name, const char* file, unsigned groups,
                         void (*body)()) noexcept {
  cases().push_back({name, file, groups, body});
}

size_t at_scale(size_t usual, size_t full) {
  const char* all = std::getenv("KEEL_TEST_ALL");
  return all != nullptr && *all != '\0' ? full : usual;
}

void fail(const char* file, int line, const std::string& what) {
  throw std::runtime_error(std::string(file_name(file)) + ":" + std::to_string(line) + ": " + what);
}

int run_selected(const char* title, const Selection& selection) {
  std::vector<CMUnitTest> chosen;
  ptrdiff_t aside = 0;
  for (Case& each : cases()) {
    if ((each.groups & selection.groups) == 0 || !is_named(each, selection.patterns)) continue;
    const bool sleeps = (each.groups & kSleeps) != 0;
    if (sleeps) start_aside(each);
    chosen.insert(sleeps ? chosen.begin() + aside++ : chosen.end(),
                  {each.name, run_case, nullptr, nullptr, &each});
  }
  if (chosen.empty()) {
    std::fputs("no test was selected\n", stderr);
    return 1;
  }
  return _cmocka_run_group_tests(title, chosen.data(), chosen.size(), nullptr, nullptr) == 0 ? 0
                                                                                             : 1;
}

}  // namespace keel::test

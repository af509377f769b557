// Declares cmocka tests where they are written. Checks throw, so they also work in child
// processes and unwind through destructors.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace keel::test {

// Among a test's groups: it mostly waits for time to pass, and shares nothing with other tests.
// Such tests run side by side, before the rest.
constexpr unsigned kSleeps = 1U << 31;

struct Declaration {
  Declaration(const char* name, const char* file, unsigned groups, void (*body)()) noexcept;
};

struct Selection {
  unsigned groups;
  std::span<char*> patterns;
};

// Runs the tests that are in one of `groups` and, if there are patterns, contain one in their
// name or are in a file of that name. Returns an exit status; selecting nothing is a failure.
int run_selected(const char* title, const Selection& selection);

// For a test whose length is a matter of repetition. KEEL_TEST_ALL=1 asks for the full one.
size_t at_scale(size_t usual, size_t full);

[[noreturn]] void fail(const char* file, int line, const std::string& what);

template <class Value>
std::string shown(const Value& value) {
  if constexpr (std::is_convertible_v<Value, std::string>) {
    return '"' + std::string(value) + '"';
  } else if constexpr (std::is_enum_v<Value>) {
    return std::to_string(static_cast<long>(value));
  } else {
    return std::to_string(value);
  }
}

template <class Actual, class Expected, class Holds>
void compare(const Actual& actual, const Expected& expected, Holds holds, const char* text,
             const char* file, int line) {
  bool good = false;
  if constexpr (std::is_integral_v<Actual> && std::is_integral_v<Expected>) {
    good = holds(static_cast<__int128_t>(actual), static_cast<__int128_t>(expected));
  } else {
    good = holds(actual, expected);
  }
  if (!good)
    fail(file, line, std::string(text) + ", with " + shown(actual) + " and " + shown(expected));
}

}  // namespace keel::test

#define TEST_IN(groups, name)                                                       \
  static void name();                                                               \
  static const keel::test::Declaration name##_entry(#name, __FILE__, groups, name); \
  static void name()
#define TEST(name) TEST_IN(1, name)

#define CHECK(...) ((__VA_ARGS__) ? void() : keel::test::fail(__FILE__, __LINE__, #__VA_ARGS__))
#define CHECK_THAT(actual, relation, expected)                                     \
  keel::test::compare(                                                             \
      actual, expected, [](const auto& a, const auto& b) { return a relation b; }, \
      #actual " " #relation " " #expected, __FILE__, __LINE__)
#define CHECK_EQ(actual, expected) CHECK_THAT(actual, ==, expected)
#define CHECK_HAS(text, part)                                                                    \
  keel::test::compare(                                                                           \
      std::string(text), std::string(part),                                                      \
      [](const std::string& a, const std::string& b) { return a.find(b) != std::string::npos; }, \
      #text " has " #part, __FILE__, __LINE__)

namespace keel::test {

// The text of the exception that `action` throws, or nothing.
template <class Action>
std::string thrown_by(Action action) {
  try {
    action();
  } catch (const std::exception& failure) {
    return failure.what();
  }
  return {};
}

}  // namespace keel::test

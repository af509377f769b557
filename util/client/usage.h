// What every tool does for --help, --version and a bad argument.
#pragma once

#include <cstdio>

namespace keel::client {

// Each returns the exit status.
inline int show_help(const char* text) {
  std::fputs(text, stdout);
  return 0;
}

inline int show_version(const char* tool) {
  std::printf("%s %s\n", tool, KEEL_VERSION);
  return 0;
}

inline int refuse_arguments(const char* usage) {
  std::fputs(usage, stderr);
  return 2;
}

}  // namespace keel::client

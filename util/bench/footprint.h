// What a process takes of memory, as the kernel counts it.
#pragma once

#include <fstream>
#include <stdexcept>
#include <string>

namespace keel::bench {

// One figure from a file such as /proc/self/status.
inline double kib_in(const char* file, const std::string& field) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);)
    if (line.starts_with(field)) return std::stod(line.substr(field.size()));
  throw std::runtime_error(std::string(file) + " has no " + field);
}

}  // namespace keel::bench

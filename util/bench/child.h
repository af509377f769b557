// A shell command that we talk to in lines, through its standard input and output.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <optional>
#include <string>

namespace keel::bench {

struct Lines {
  FILE* in = stdin;
  FILE* out = stdout;

  void write(const std::string& line) const;
  // Nothing at the end of the input.
  std::optional<std::string> read() const;
};

class Child : public Lines {
 public:
  explicit Child(const std::string& command);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  // Ends its input and waits for it.
  ~Child();

 private:
  pid_t pid_ = 0;
};

}  // namespace keel::bench

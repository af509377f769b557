#include "bench/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stdexcept>

namespace keel::bench {

void Lines::write(const std::string& line) const {
  std::fprintf(out, "%s\n", line.c_str());
  std::fflush(out);
}

std::optional<std::string> Lines::read() const {
  std::string line;
  for (int letter = 0; (letter = std::fgetc(in)) != EOF; line += static_cast<char>(letter))
    if (letter == '\n') return line;
  return std::nullopt;
}

Child::Child(const std::string& command) {
  int to_child[2];
  int from_child[2];
  if (pipe2(to_child, O_CLOEXEC) != 0 || pipe2(from_child, O_CLOEXEC) != 0)
    throw std::runtime_error("cannot make a pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, to_child[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, from_child[1], STDOUT_FILENO);
  const char* arguments[] = {"sh", "-c", command.c_str(), nullptr};
  const int failure =
      posix_spawn(&pid_, "/bin/sh", &actions, nullptr, const_cast<char**>(arguments), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(to_child[0]);
  close(from_child[1]);
  if (failure != 0) throw std::runtime_error("cannot start " + command);
  out = fdopen(to_child[1], "w");
  in = fdopen(from_child[0], "r");
}

Child::~Child() {
  std::fclose(out);
  waitpid(pid_, nullptr, 0);
  std::fclose(in);
}

}  // namespace keel::bench

#include "run/program.h"

#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <vector>

#include "base/words.h"

namespace keel::run {
namespace {

// Linkers put the names of dynamic symbols near the start.
constexpr size_t kMostBytesOfNames = 32 << 20;

std::string start_of(const std::filesystem::path& file) {
  std::error_code ignored;
  std::string bytes(std::min(std::filesystem::file_size(file, ignored), kMostBytesOfNames), '\0');
  std::ifstream(file).read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  return bytes;
}

// Empty if the word is no program's name.
std::filesystem::path program_named(const std::string& word) {
  const char* path = std::getenv("PATH");
  std::istringstream directories(
      word.find('/') != std::string::npos || path == nullptr ? "." : path + std::string(":."));
  for (std::string directory; std::getline(directories, directory, ':');) {
    std::filesystem::path file = std::filesystem::path(directory) / word;
    if (std::error_code ignored;
        std::filesystem::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0)
      return file;
  }
  return {};
}

// An interpreter, a script or a wrapper does not call MPI_Init itself, and so may do anything.
bool makes_no_windows(const std::filesystem::path& program) {
  std::vector<std::filesystem::path> files{program};
  const std::string libraries = output_of("ldd " + shell_quoted(program.string()));
  if (libraries.find("not found") != std::string::npos) return false;
  std::istringstream words(libraries);
  for (std::string word; words >> word;) {
    const std::string name = std::filesystem::path(word).filename();
    if (word.starts_with('/') && !name.starts_with("libmpi.") && !name.starts_with("libmpi_") &&
        !name.starts_with("libopen-"))
      files.emplace_back(word);
  }
  bool starts_mpi = false;
  bool asks_for_threads = false;
  bool loads_plugins = false;
  for (const std::filesystem::path& file : files) {
    const std::string bytes = start_of(file);
    const auto has = [&](const char* text) { return bytes.find(text) != std::string::npos; };
    if (has("MPI_Win_") || has("mpi_win_") || has("MPI_Comm_spawn") || has("mpi_comm_spawn"))
      return false;
    starts_mpi |= has("MPI_Init") || has("mpi_init");
    asks_for_threads |= has("MPI_Init_thread") || has("mpi_init_thread");
    loads_plugins |= has("dlopen") && (has("MPI_") || has("mpi_"));
  }
  // A plugin's windows would still work by messages, but not under MPI_THREAD_MULTIPLE.
  return starts_mpi && !(asks_for_threads && loads_plugins);
}

}  // namespace

bool makes_no_windows(std::span<const std::string> words) {
  bool has_program = false;
  bool is_argument = false;
  for (const std::string& word : words) {
    // With these, a word may name another file than it does here.
    if (is_one_of(word, {"-wdir", "--wdir", "-wd", "--wd", "-path", "--path"})) return false;
    if (word == ":") is_argument = false;
    const std::filesystem::path program = is_argument ? "" : program_named(word);
    if (program.empty()) continue;
    if (!makes_no_windows(program)) return false;
    has_program = is_argument = true;
  }
  return has_program && is_argument;
}

std::string output_of(const std::string& command) {
  const std::unique_ptr<FILE, int (*)(FILE*)> output(
      popen((command + " 2>/dev/null </dev/null").c_str(), "r"), pclose);
  std::string text(64 << 10, '\0');
  text.resize(output ? std::fread(text.data(), 1, text.size(), output.get()) : 0);
  return text;
}

}  // namespace keel::run

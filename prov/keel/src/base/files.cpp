#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/handles.h"

namespace keel {

std::string read_small_file(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char text[8192];
  ssize_t size = file ? read(file.get(), text, sizeof text) : 0;
  while (size > 0 && text[size - 1] == '\n') --size;
  return size > 0 ? std::string(text, static_cast<size_t>(size)) : std::string();
}

std::string read_whole_file(const std::string& path, size_t size) {
  const std::string action = "read " + path;
  const UniqueFd file(checked(open(path.c_str(), O_RDONLY | O_CLOEXEC), action.c_str()));
  std::string text(size, '\0');
  text.resize(static_cast<size_t>(checked(read(file.get(), text.data(), size), action.c_str())));
  return text;
}

}  // namespace keel

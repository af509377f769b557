#include "base/files.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/handles.h"

namespace keel {

std::string read_small_file(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char text[8192];
  ssize_t size = file ? read(file.get(), text, sizeof text) : 0;
  while (size > 0 && text[size - 1] == '\n') --size;
  return size > 0 ? std::string(text, static_cast<size_t>(size)) : std::string();
}

}  // namespace keel

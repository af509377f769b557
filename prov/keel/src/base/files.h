// Facts that the kernel publishes as small files.
#pragma once

#include <string>

namespace keel {

// The first 8 KiB of a file without trailing newlines, or nothing if it cannot be read.
std::string read_small_file(const std::string& path);

}  // namespace keel

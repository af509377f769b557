// Small files, such as those in which the kernel publishes facts.
#pragma once

#include <string>

namespace keel {

// The first 8 KiB of a file without trailing newlines, or nothing if it cannot be read.
std::string read_small_file(const std::string& path);
// Up to `size` bytes of a plain file. Throws.
std::string read_whole_file(const std::string& path, size_t size);

}  // namespace keel

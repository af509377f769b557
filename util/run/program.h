// What can be told about a job's program from its file, and those of its libraries.
#pragma once

#include <span>
#include <string>

namespace keel::run {

// `words` follow the launcher. True only if they name programs, and none of those can need windows.
bool makes_no_windows(std::span<const std::string> words);

// What a shell command prints, up to 64 KiB.
std::string output_of(const std::string& command);

}  // namespace keel::run

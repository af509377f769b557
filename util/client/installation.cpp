#include "client/installation.h"

#include <cstdlib>
#include <filesystem>

namespace keel::client {

namespace fs = std::filesystem;

std::string own_path() { return fs::read_symlink("/proc/self/exe"); }

std::string own_provider_directory() {
  const fs::path here = fs::path(own_path()).parent_path();
  // Relative first, so that an installation can be moved; then the build tree's place.
  const fs::path installed = fs::path(KEEL_PROVIDER_DIR).lexically_relative(KEEL_BIN_DIR);
  for (const fs::path& directory : {here / installed, here / ".libs", fs::path(KEEL_PROVIDER_DIR)})
    if (std::error_code ignored; fs::exists(directory / "libkeel-fi.so", ignored))
      return directory.lexically_normal();
  return {};
}

void offer_own_provider() {
  if (const std::string directory = own_provider_directory(); !directory.empty())
    setenv("FI_PROVIDER_PATH", directory.c_str(), 0);
}

}  // namespace keel::client

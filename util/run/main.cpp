// keel-run: starts an MPI job whose traffic goes through keel. It becomes the launcher, so
// signals and the exit status need no forwarding.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <vector>

#include "base/words.h"
#include "client/installation.h"

namespace keel {
namespace {

constexpr const char* kUsage = R"(usage: keel-run LAUNCHER [ARGUMENT...]
       keel-run --print [LAUNCHER [ARGUMENT...]]
Runs an MPI launcher (mpiexec, mpirun, srun) with the settings that send its traffic through keel.
Settings that are already in the environment are kept. --print shows them instead. See keel-run(1).
)";
constexpr const char* kForwardedList = "OMPI_MCA_mca_base_env_list";

enum Mpi : unsigned {
  kOpenMpi = 1,
  kMpich = 2,
  kMvapich = 4,
  kUnknown = kOpenMpi | kMpich | kMvapich
};

struct Setting {
  Mpi mpi;
  const char* name;
  const char* value;
};

constexpr Setting kSettings[] = {
    {kUnknown, "FI_PROVIDER", "keel"},
    {kOpenMpi, "OMPI_MCA_pml", "cm"},
    {kOpenMpi, "OMPI_MCA_mtl", "ofi"},
    {kOpenMpi, "OMPI_MCA_btl", "self,ofi"},
    // Only "sm" has MPI_Win_allocate_shared. It takes no window that "rdma" would send to us.
    {kOpenMpi, "OMPI_MCA_osc", "sm,rdma"},
    {kMpich, "MPIR_CVAR_CH4_NETMOD", "ofi"},
    {kMpich, "MPIR_CVAR_NOLOCAL", "1"},
    {kMvapich, "MVP_CH4_NETMOD", "ofi"},
    {kMvapich, "MVP_NOLOCAL", "1"},
};

using Environment = std::map<std::string, std::string>;

// Only a launcher with a well-known name is asked: another program might take --version as work.
Mpi recognise(const std::string& launcher) {
  const std::string name = std::filesystem::path(launcher).filename();
  if (name == "mpirun_rsh") return kMvapich;
  if (!name.starts_with("mpirun") && !name.starts_with("mpiexec") && name != "orterun")
    return kUnknown;
  const std::string command = shell_quoted(launcher) + " --version 2>&1 </dev/null";
  const std::unique_ptr<FILE, int (*)(FILE*)> output(popen(command.c_str(), "r"), pclose);
  std::string text(16384, '\0');
  text =
      lowered(text.substr(0, output ? std::fread(text.data(), 1, text.size(), output.get()) : 0));
  const auto mentions = [&](const char* word) { return text.find(word) != std::string::npos; };
  if (mentions("open mpi") || mentions("openrte")) return kOpenMpi;
  if (mentions("mvapich")) return kMvapich;
  return mentions("hydra") ? kMpich : kUnknown;
}

std::string value_of(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string with_item(const std::string& list, const std::string& item, char separator) {
  const std::string marked = separator + list + separator;
  if (marked.find(separator + item + separator) != std::string::npos ||
      marked.find(separator + item + "=") != std::string::npos)
    return list;
  return list.empty() ? item : list + separator + item;
}

Environment settings_for(Mpi mpi) {
  Environment settings;
  for (const Setting& setting : kSettings)
    if ((setting.mpi & mpi) != 0)
      settings[setting.name] =
          std::getenv(setting.name) != nullptr ? value_of(setting.name) : setting.value;
  const std::string directory = client::own_provider_directory();
  if (directory.empty())
    throw std::runtime_error("libkeel-fi.so is not installed beside this program");
  settings["FI_PROVIDER_PATH"] = with_item(value_of("FI_PROVIDER_PATH"), directory, ':');
  return settings;
}

// Open MPI gives ranks on other nodes only the variables that it is told to. It refuses a job
// that uses both ways of telling it, so this follows the user's choice.
void forward_to_other_nodes(Environment& settings, std::vector<std::string>& command) {
  std::vector<std::string> names{"FI_PROVIDER", "FI_PROVIDER_PATH"};
  for (char** entry = environ; *entry != nullptr; ++entry)
    if (const std::string name(*entry, std::strcspn(*entry, "="));
        name.starts_with("FI_") && !settings.contains(name))
      names.push_back(name);
  const auto has = [&](const char* word) {
    return std::find(command.begin(), command.end(), word) != command.end();
  };
  if (has("mca_base_env_list")) return;
  for (const std::string& name : names) {
    if (has("-x") && value_of(kForwardedList).empty()) {
      command.insert(command.begin() + 1, {"-x", name});
    } else {
      settings[kForwardedList] = with_item(
          settings.try_emplace(kForwardedList, value_of(kForwardedList)).first->second, name, ';');
    }
  }
}

int run(std::vector<std::string> command) {
  const bool prints = !command.empty() && command[0] == "--print";
  if (prints || (!command.empty() && command[0] == "--")) command.erase(command.begin());
  if (!command.empty() && (command[0] == "--help" || command[0] == "-h"))
    return std::fputs(kUsage, stdout), 0;
  if ((command.empty() && !prints) || (!command.empty() && command[0].starts_with('-')))
    return std::fputs(kUsage, stderr), 2;

  const Mpi mpi = command.empty() ? kUnknown : recognise(command[0]);
  Environment settings = settings_for(mpi);
  if (mpi == kOpenMpi) forward_to_other_nodes(settings, command);
  if (settings["FI_PROVIDER"].find("keel") == std::string::npos)
    std::fprintf(stderr, "keel-run: keeping FI_PROVIDER=%s; unset it to use keel\n",
                 settings["FI_PROVIDER"].c_str());
  for (const auto& [name, value] : settings) {
    if (prints) std::printf("export %s=%s\n", name.c_str(), shell_quoted(value).c_str());
    setenv(name.c_str(), value.c_str(), 1);
  }
  if (prints) return 0;

  std::vector<char*> words(command.size() + 1);
  std::transform(command.begin(), command.end(), words.begin(),
                 [](std::string& word) { return word.data(); });
  execvp(words[0], words.data());
  const int failure = errno;
  std::fprintf(stderr, "keel-run: cannot run %s: %s\n", words[0], std::strerror(failure));
  return failure == ENOENT ? 127 : 126;
}

}  // namespace
}  // namespace keel

int main(int argc, char** argv) try {
  return keel::run({argv + 1, argv + argc});
} catch (const std::exception& failure) {
  std::fprintf(stderr, "keel-run: %s\n", failure.what());
  return 125;
}

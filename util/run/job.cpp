#include "run/job.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "base/words.h"
#include "run/program.h"

namespace keel::run {
namespace {

constexpr std::string_view kMcaPrefix = "OMPI_MCA_";

// Only known launchers are asked for their version, since another program might take --version as
// work.
bool is_launcher(const std::filesystem::path& path) {
  const std::string name = path.filename();
  return is_one_of(name.substr(0, name.find_first_of(".-")), {"mpirun", "mpiexec", "orterun"});
}

// Each entry is a name, and then perhaps slots or a comment.
void add_hosts(std::istream&& entries, char separator, std::set<std::string>& hosts) {
  for (std::string entry; std::getline(entries, entry, separator);) {
    const std::string_view text = trimmed(entry);
    if (const std::string_view name = text.substr(0, text.find_first_of(": \t#")); !name.empty())
      hosts.emplace(name);
  }
}

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

}  // namespace

Job::Job(std::vector<std::string> command) : command_(std::move(command)) {
  for (; launcher_ < command_.size(); ++launcher_) {
    const std::filesystem::path word = command_[launcher_];
    // The words after srun are the job's program, not a launcher.
    if (word.filename() == "srun") return;
    if (word.filename() == "mpirun_rsh") mpi_ = kMvapich;
    if (is_launcher(word)) recognise(word);
    if (mpi_ != kAnyMpi) return;
  }
}

void Job::recognise(const std::string& launcher) {
  const std::string version = lowered(output_of(shell_quoted(launcher) + " --version"));
  const auto mentions = [&](const char* words) { return version.find(words) != std::string::npos; };
  mpi_ = mentions("intel(r) mpi library")              ? kIntelMpi
         : mentions("hydra")                           ? (mentions("mvapich") ? kMvapich : kMpich)
         : mentions("open mpi") || mentions("openrte") ? kOpenMpi
                                                       : kAnyMpi;
  is_open_mpi_4_ = mpi_ == kOpenMpi && mentions(") 4.");
  if (const size_t start = version.find("--with-device="); start != std::string::npos) {
    const std::string device = version.substr(start, version.find_first_of("' ", start) - start);
    // Plain "ch4" leaves the choice to MPICH's configure script.
    lacks_libfabric_ = device.find("ofi") == std::string::npos && !device.ends_with("=ch4");
  }
}

bool Job::makes_no_windows() const {
  return launcher_ < command_.size() &&
         run::makes_no_windows(std::span(command_).subspan(launcher_ + 1));
}

bool Job::is_fault_tolerant() const {
  if (mpi_ != kOpenMpi) return false;
  for (size_t i = 1; i < command_.size(); ++i) {
    const std::string& word = command_[i];
    if (word != "--with-ft" && !word.starts_with("--with-ft=")) continue;
    const std::string value = word != "--with-ft"       ? word.substr(word.find('=') + 1)
                              : i + 1 < command_.size() ? command_[i + 1]
                                                        : "";
    return parse_switch(value).value_or(true);
  }
  return parse_switch(value_of("OMPI_MCA_mpi_ft_enable").value_or("0")).value_or(false);
}

bool Job::has_one_node() const {
  // A launcher with no arguments is only named, for --print.
  if (launcher_ + 1 >= command_.size() || command_[launcher_].ends_with("mpirun_rsh") ||
      mpi_ == kAnyMpi)
    return false;
  std::set<std::string> hosts;
  for (size_t i = launcher_ + 1; i + 1 < command_.size(); ++i) {
    std::string_view option = command_[i];
    if (option.starts_with("--")) option.remove_prefix(1);
    option = option.substr(0, option.find('='));
    const size_t equals = command_[i].find('=');
    const std::string value =
        equals != std::string::npos ? command_[i].substr(equals + 1) : command_[i + 1];
    if (option == "-configfile") return false;
    if (is_one_of(option, {"-host", "-hosts", "-hostlist"}))
      add_hosts(std::istringstream(value), ',', hosts);
    if (!is_one_of(option, {"-f", "-hostfile", "-machinefile", "-machine"})) continue;
    // Reading a pipe would take its lines from the launcher.
    if (std::error_code ignored; !std::filesystem::is_regular_file(value, ignored)) return false;
    add_hosts(std::ifstream(value), '\n', hosts);
  }
  if (!hosts.empty()) return hosts.size() == 1;
  if (const char* count = std::getenv("SLURM_JOB_NUM_NODES")) return parse_size(count) == 1U;
  constexpr const char* kHostLists[] = {
      "HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "PBS_NODEFILE",    "LSB_MCPU_HOSTS",
      "PE_HOSTFILE",     "SLURM_NODELIST",        "COBALT_NODEFILE", "LOADL_HOSTFILE"};
  return std::ranges::none_of(kHostLists, is_set);
}

std::optional<std::string> Job::value_of(const std::string& variable) const {
  const bool is_mca = variable.starts_with(kMcaPrefix);
  for (size_t i = 1; i < command_.size(); ++i) {
    const std::string& word = command_[i];
    const std::string& option = command_[i - 1];
    if (word.starts_with(variable + "=")) return word.substr(variable.size() + 1);
    const bool is_named = is_mca && is_one_of(option, {"-mca", "--mca", "-gmca", "--gmca"})
                              ? word == variable.substr(kMcaPrefix.size())
                              : word == variable && is_one_of(option, {"-genv", "-env"});
    if (is_named && i + 1 < command_.size()) return command_[i + 1];
  }
  const char* value = std::getenv(variable.c_str());
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

}  // namespace keel::run

#include "transport/verbs/topology.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/words.h"

namespace keel::verbs {
namespace {

// As the kernel writes "0-3,8".
std::set<unsigned> read_list(const std::string& path) {
  std::set<unsigned> members;
  std::istringstream list(read_small_file(path));
  for (std::string run; std::getline(list, run, ',');) {
    unsigned first = 0;
    unsigned last = 0;
    const int fields = std::sscanf(run.c_str(), "%u-%u", &first, &last);
    for (unsigned each = first; fields > 0 && each <= std::max(first, last); ++each)
      members.insert(each);
  }
  return members;
}

std::string linked_name(const std::string& path) {
  std::error_code failure;
  return std::filesystem::read_symlink(path, failure).filename();
}

std::optional<size_t> launchers_local_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID",
                           "FLUX_TASK_LOCAL_ID", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"})
    if (const char* value = std::getenv(name)) return parse_size(value);
  return {};
}

// Slurm's is a list such as "4(x2),3", whose first number is the largest.
std::optional<size_t> launchers_local_size() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE",
                           "MV2_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"})
    if (const char* value = std::getenv(name))
      return std::max<size_t>(std::strtoul(value, nullptr, 10), 1);
  return {};
}

}  // namespace

size_t most_local_ranks() {
  if (const std::optional<size_t> ranks = launchers_local_size()) return *ranks;
  const auto processors = static_cast<size_t>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
  const size_t siblings =
      read_list("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list").size();
  return processors / std::clamp<size_t>(siblings, 1, processors);
}

void read_device(const std::string& directory, unsigned port, Nic& nic) {
  const std::string rate = read_small_file(format("%s/ports/%u/rate", directory.c_str(), port));
  nic.gigabits = std::strtod(rate.c_str(), nullptr);
  nic.firmware = read_small_file(directory + "/fw_ver");
  nic.vendor_id = read_small_file(directory + "/device/vendor");
  nic.device_id = read_small_file(directory + "/device/device");
  nic.driver = linked_name(directory + "/device/driver");
  // The kernel writes -1 if it does not know.
  if (const auto node = parse_size(read_small_file(directory + "/device/numa_node")))
    nic.numa_node = static_cast<unsigned>(*node);
  PciAddress pci;
  if (std::sscanf(linked_name(directory + "/device").c_str(), "%hx:%hhx:%hhx.%hhx", &pci.domain,
                  &pci.bus, &pci.device, &pci.function) == 4)
    nic.pci = pci;
}

Placement Placement::of_this_thread() {
  // Enough for the largest kernel configuration.
  cpu_set_t masks[8] = {};
  std::vector<unsigned> cpus;
  sched_getaffinity(0, sizeof masks, masks);
  for (unsigned cpu = 0; cpu < sizeof masks * 8; ++cpu)
    if (CPU_ISSET_S(cpu, sizeof masks, masks)) cpus.push_back(cpu);
  Placement placement = of("/sys/devices/system/node", cpus, launchers_local_rank());
  placement.ranks = launchers_local_size().value_or(launchers_local_rank().value_or(0) + 1);
  return placement;
}

Placement Placement::of(const std::string& nodes, const std::vector<unsigned>& cpus,
                        std::optional<size_t> local_rank) {
  Placement placement;
  const std::set<unsigned> online = read_list(nodes + "/online");
  bool has_whole_node = online.empty();
  for (const unsigned node : online) {
    const std::string directory = format("%s/node%u", nodes.c_str(), node);
    const std::set<unsigned> members = read_list(directory + "/cpulist");
    const auto ours = static_cast<size_t>(
        std::ranges::count_if(cpus, [&](unsigned cpu) { return members.contains(cpu); }));
    has_whole_node = has_whole_node || (ours != 0 && ours == members.size());
    std::istringstream row(read_small_file(directory + "/distance"));
    for (const unsigned other : online)
      if (size_t distance = 0; row >> distance) placement.distances[other] += ours * distance;
  }
  // A process that has only part of a NUMA node is likely to have that part to itself.
  placement.ordinal = local_rank.value_or(
      has_whole_node || cpus.empty() ? static_cast<size_t>(getpid()) : cpus.front());
  return placement;
}

size_t Placement::distance_to(const Nic& nic) const {
  const auto found = nic.numa_node ? distances.find(*nic.numa_node) : distances.end();
  return found != distances.end() ? found->second : SIZE_MAX;
}

// The ranks near two NICs may be 0, 2, 4 and 6, so a remainder will not do. The sum of the digits
// spreads such strides as evenly as it does neighbours.
size_t Placement::share(size_t count) const {
  size_t sum = 0;
  for (size_t left = ordinal; left != 0 && count > 1; left /= count) sum += left % count;
  return sum % count;
}

}  // namespace keel::verbs

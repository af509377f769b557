#include "run/plan.h"

#include <unistd.h>

#include <algorithm>
#include <boost/algorithm/string/join.hpp>
#include <cstring>
#include <sstream>

#include "base/words.h"
#include "client/installation.h"

namespace keel::run {
namespace {

enum Role : uint8_t {
  // With another value, messages bypass keel.
  kSelects,
  kSupports,
  // Sends the traffic within a node through libfabric.
  kTakesNode,
};

struct Setting {
  Mpi mpi;
  const char* name;
  const char* value;
  Role role;
};

constexpr Setting kSettings[] = {
    {kAnyMpi, "FI_PROVIDER", "keel", kSelects},
    {kOpenMpi, "OMPI_MCA_pml", "cm", kSelects},
    {kOpenMpi, "OMPI_MCA_mtl", "ofi", kSelects},
    {kOpenMpi, "OMPI_MCA_btl", "self,ofi", kSupports},
    // This leaves osc "rdma", which uses the btl, and the others for windows that it cannot serve.
    {kOpenMpi, "OMPI_MCA_osc", "^ucx", kSupports},
    // Then "sm" takes an allocated window on one node, where 4.1.4's "rdma" crashes in a swap.
    {kOpenMpi, "OMPI_MCA_osc_rdma_priority", "90", kSupports},
    {kMpich, "MPIR_CVAR_CH4_NETMOD", "ofi", kSelects},
    {kMpich, "MPIR_CVAR_NOLOCAL", "1", kTakesNode},
    {kMvapich, "MVP_CH4_NETMOD", "ofi", kSelects},
    {kMvapich, "MVP_NOLOCAL", "1", kTakesNode},
    {kIntelMpi, "I_MPI_OFI_PROVIDER", "keel", kSelects},
    {kIntelMpi, "I_MPI_FABRICS", "ofi", kTakesNode},
    {kIntelMpi, "I_MPI_COLL_INTRANODE", "pt2pt", kTakesNode},
};

// Settings that a user may export after --print. For these an empty value means unset, which is
// not true of libfabric's FI_MR_CACHE_* and FI_LOG_LEVEL.
constexpr const char* kLaterSettings[] = {
    "FI_KEEL_TRANSPORTS",   "FI_KEEL_IFACE",         "FI_KEEL_PORT_RANGE",
    "FI_KEEL_MAX_QPS",      "FI_KEEL_MAX_RAILS",     "FI_KEEL_CONNECT_TIMEOUT",
    "FI_KEEL_PEER_TIMEOUT", "FI_KEEL_TRAFFIC_CLASS", "FI_KEEL_SERVICE_LEVEL",
    "FI_KEEL_EAGER_LIMIT",  "FI_KEEL_SINGLE_COPY",   "FI_KEEL_ASYNC_PROGRESS",
    "FI_KEEL_HUGE_PAGES",   "FI_KEEL_SHM_DIR",       "FI_KEEL_AUTH_KEY_FILE",
    "FI_KEEL_STATS"};

using Words = std::vector<std::string>;

Words items_of(const std::string& list, char separator) {
  Words items;
  std::istringstream text(list);
  for (std::string item; std::getline(text, item, separator);)
    if (!item.empty()) items.push_back(item);
  return items;
}

std::string own_value(const char* variable, const char* otherwise = "") {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : otherwise;
}

// Intel MPI's libfabric loads the first directory's providers alone. So keel's comes first if
// keel is to be used, and must not otherwise.
std::string provider_path(bool is_first) {
  const std::string directory = client::own_provider_directory();
  if (directory.empty())
    throw std::runtime_error("libkeel-fi.so is not installed beside this program");
  const std::string path = own_value("FI_PROVIDER_PATH");
  // This mark asks libfabric to prefer earlier directories.
  const std::string mark = path.starts_with('@') ? "@" : "";
  Words directories = items_of(path.substr(mark.size()), ':');
  std::erase(directories, directory);
  directories.insert(is_first ? directories.begin() : directories.end(), directory);
  return mark + boost::join(directories, ":");
}

// Open MPI gives other nodes only the variables that it is told to. Version 4 refuses a job that
// has both -x and mca_base_env_list, and a script may hide either from us. The two variables
// extended below clash with neither: version 4 keeps the -x lines of a tuning file in the first,
// and version 5 reads the second.
void forward_to_other_nodes(Plan& plan, bool covers_later_settings) {
  plan.forwarded = {"FI_PROVIDER", "FI_PROVIDER_PATH"};
  for (char** entry = environ; *entry != nullptr; ++entry)
    if (const std::string name(*entry, std::strcspn(*entry, "=")); name.starts_with("FI_") &&
                                                                   !plan.variables.contains(name) &&
                                                                   !own_value(name.c_str()).empty())
      plan.forwarded.push_back(name);
  // Version 4 takes no pattern, and stops at a name that has no variable. So each is made, empty.
  Words listed = plan.forwarded;
  for (const char* name : kLaterSettings) {
    if (!covers_later_settings || !own_value(name).empty()) continue;
    plan.variables[name] = "";
    listed.emplace_back(name);
  }
  const auto extend = [&](const char* variable, const char* usual, char separator,
                          const Words& more) {
    Words items = items_of(own_value(variable, usual), separator);
    for (const std::string& item : more)
      if (std::ranges::count(items, item) == 0) items.push_back(item);
    plan.variables[variable] = boost::join(items, std::string(1, separator));
  };
  extend("OMPI_MCA_mca_base_env_list_internal", "", ';', listed);
  extend("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*", ',', {"FI_*"});
}

bool keeps_node_to_itself(const Job& job, bool all_traffic) {
  return std::ranges::any_of(kSettings, [&](const Setting& setting) {
    const std::string value = job.value_of(setting.name).value_or(all_traffic ? setting.value : "");
    return setting.role == kTakesNode && setting.mpi == job.mpi() && value != setting.value &&
           !parse_switch(value).value_or(false);
  });
}

// Under fault tolerance `pml cm` crashes, and `btl ofi` ends a rank whose send to a dead one fails.
// What an earlier --print has set is undone.
Plan plan_without_keel() {
  Plan plan;
  for (const auto& [name, ours, other] :
       {std::tuple("OMPI_MCA_pml", "cm", "ob1"), {"OMPI_MCA_btl", "self,ofi", "^ofi"}})
    plan.variables[name] = own_value(name, ours) == ours ? other : own_value(name);
  plan.notices.emplace_back(
      "nothing will go through keel: under Open MPI's fault tolerance, libfabric's errors would "
      "end the surviving ranks; see docs/mpi.md");
  return plan;
}

// Only the windows of `osc rdma` use `btl ofi`, and version 4 sleeps for a second as it closes
// that btl.
bool is_better_without_btl(const Job& job) {
  return job.is_open_mpi_4() && !job.has_wrapper() &&
         (!list_allows(job.value_of("OMPI_MCA_osc").value_or("rdma"), "rdma") ||
          job.makes_no_windows());
}

}  // namespace

Plan plan_for(const Job& job, bool all_traffic, bool is_for_later) {
  if (job.is_fault_tolerant()) return plan_without_keel();
  Plan plan;
  const unsigned possible = job.has_wrapper() ? kAnyMpi : job.mpi();
  // An MPI that will not use libfabric gets no settings, since they would break it.
  unsigned left_alone = 0;
  bool is_keel_chosen = true;
  if (job.lacks_libfabric()) {
    left_alone = kMpich | kMvapich;
    plan.notices.emplace_back(
        "this MPI was built without libfabric, so nothing will go through keel; use one that was "
        "configured with --with-device=ch4:ofi");
  }
  for (const Setting& setting : kSettings) {
    const std::string value = job.value_of(setting.name).value_or(setting.value);
    if (setting.role != kSelects || (setting.mpi & job.mpi()) == 0 ||
        list_allows(setting.mpi == kAnyMpi ? lowered(value) : value, setting.value))
      continue;
    plan.notices.push_back("keeping " + std::string(setting.name) + "=" + value +
                           ", so no message will go through keel; unset it to use keel");
    if (setting.mpi != kAnyMpi) left_alone |= setting.mpi;
    if (std::string_view(setting.value) == "keel") is_keel_chosen = false;
  }
  if (!is_keel_chosen) left_alone |= kIntelMpi;
  if (plan.notices.empty() && job.has_one_node() && keeps_node_to_itself(job, all_traffic))
    plan.notices.emplace_back(
        "nothing will go through keel: this job is on one node, where its MPI uses shared memory "
        "of its own; see --all-traffic in keel-run(1)");

  for (const Setting& setting : kSettings)
    if ((setting.mpi & possible & ~left_alone) != 0 && (setting.role != kTakesNode || all_traffic))
      plan.variables[setting.name] = own_value(setting.name, setting.value);
  if (plan.variables.contains("OMPI_MCA_btl") && is_better_without_btl(job))
    plan.variables["OMPI_MCA_btl"] = own_value("OMPI_MCA_btl", "self");
  plan.variables["FI_PROVIDER_PATH"] = provider_path(is_keel_chosen);
  if ((possible & ~left_alone & kOpenMpi) == 0) return plan;
  forward_to_other_nodes(plan, is_for_later && (job.is_open_mpi_4() || possible == kAnyMpi));
  return plan;
}

}  // namespace keel::run

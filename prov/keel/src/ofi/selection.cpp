#include "ofi/selection.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/words.h"
#include "ofi/provider.h"

namespace keel::ofi {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? lowered(value) : "";
}

// A job that is held to "pml cm" has nothing else to fall back on.
bool is_asked_for() {
  constexpr const char* kLists[] = {"FI_PROVIDER", "OMPI_MCA_opal_common_ofi_provider_include",
                                    "OMPI_MCA_mtl_ofi_provider_include"};
  return variable("OMPI_MCA_pml") == "cm" || std::ranges::any_of(kLists, [](const char* name) {
           const std::string list = variable(name);
           return !list.empty() && !list.starts_with('^') && list_allows(list, kName);
         });
}

}  // namespace

// Open MPI picks a provider on each rank alone, and fails if they differ. Its launcher gives
// FI_PROVIDER_PATH only to the ranks on its own node, unless told otherwise, and no rank can see
// whether it was told.
void check_may_offer(const fi_fabric_attr& asked) {
  if (variable("OMPI_COMM_WORLD_SIZE") == variable("OMPI_COMM_WORLD_LOCAL_SIZE") ||
      variable("FI_PROVIDER_PATH").empty() || is_asked_for() ||
      (asked.prov_name != nullptr && lowered(asked.prov_name) == kName))
    return;
  throw Error(FI_ENODATA,
              "this Open MPI job spans nodes, which may not all have FI_PROVIDER_PATH, so keel "
              "serves it only if asked; start it with keel-run");
}

// Open MPI 5.0.10 would take another library's fabric and domain for its own, and close them.
bool may_name_open_objects() { return variable("OMPI_COMM_WORLD_SIZE").empty(); }

}  // namespace keel::ofi

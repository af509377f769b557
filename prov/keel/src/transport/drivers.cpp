// The list of transports. A peer gets the first that reaches it.
#include "transport/shm/driver.h"
#include "transport/tcp/driver.h"
#include "transport/verbs/driver.h"

namespace keel {

std::vector<std::unique_ptr<Driver>> open_drivers(const DriverContext& context) {
  std::vector<std::unique_ptr<Driver>> drivers;
  drivers.push_back(shm::open_driver(context));
  for (auto& driver : verbs::open_drivers(context)) drivers.push_back(std::move(driver));
  drivers.push_back(tcp::open_driver(context, drivers[1]->needs_introductions()));
  // Drivers that carry only rails go last, since the search for an ordered link skips them.
  std::stable_partition(drivers.begin(), drivers.end(),
                        [](const auto& driver) { return !driver->has_only_rails(); });
  return drivers;
}

std::optional<Nic> find_nic(const DriverContext& context) { return verbs::find_nic(context); }

}  // namespace keel

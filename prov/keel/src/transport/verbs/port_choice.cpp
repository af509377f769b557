#include <algorithm>
#include <tuple>

#include "base/interfaces.h"
#include "transport/verbs/ports.h"

namespace keel::verbs {
namespace {

bool is_named(const Port& port, const std::string& name) {
  return name == port.device || name == format("%s:%u", port.device.c_str(), port.number) ||
         name == port.interface || name == port.ip.text();
}

}  // namespace

std::string Port::text() const {
  std::string text = format("%s:%u", device.c_str(), number);
  if (!interface.empty()) text += format(" (%s, %s)", interface.c_str(), ip.text().c_str());
  return problem.empty() ? text : text + ": " + problem;
}

Port choose_port(const std::vector<Port>& ports, const std::string& iface, const Ip& source) {
  // Ties go to the first, so that identical nodes choose the same network.
  const auto merit = [&](const Port& port) {
    return std::tuple(port.ip == source, port.gigabits, port.ip.is_v4());
  };
  const Port* best = nullptr;
  std::string seen;
  for (const Port& port : ports) {
    seen += (seen.empty() ? "" : "; ") + port.text();
    if (!port.problem.empty() || !(iface.empty() || is_named(port, iface))) continue;
    if (best == nullptr || merit(port) > merit(*best)) best = &port;
  }
  if (best != nullptr) return *best;
  if (!iface.empty())
    throw Error(FI_EINVAL, format("FI_KEEL_IFACE=\"%s\" names no usable RDMA port; found: %s",
                                  iface.c_str(), seen.empty() ? "none" : seen.c_str()));
  if (ports.empty()) throw Error(FI_ENODEV, "no RDMA device was found");
  throw Error(FI_ENODEV, "no RDMA device was found that can be used: " + seen);
}

bool can_do_without_device(const Settings& settings) {
  if (settings.iface.empty()) return settings.use_shm || settings.use_tcp;
  return settings.use_tcp && std::ranges::any_of(find_interfaces(), [&](const Interface& each) {
           return each.is_named(settings.iface);
         });
}

}  // namespace keel::verbs

#include <algorithm>
#include <tuple>

#include "base/interfaces.h"
#include "base/words.h"
#include "transport/transport.h"
#include "transport/verbs/ports.h"

namespace keel::verbs {
namespace {

bool is_device_named(const Port& port, const std::string& names) {
  return std::ranges::any_of(listed_words(names), [&](std::string_view name) {
    return name == port.device || name == format("%s:%u", port.device.c_str(), port.number);
  });
}

bool is_named(const Port& port, const std::string& names) {
  return is_device_named(port, names) ||
         std::ranges::any_of(listed_words(names), [&](std::string_view name) {
           return port.has_ip() && (name == port.interface || name == port.ip.text());
         });
}

// Whether `port` may serve beside the chosen port.
bool may_join(const Port& port, const Settings& settings) {
  return port.problem.empty() && port.has_ip() && is_wanted(port, settings) &&
         (settings.iface.empty() || is_named(port, settings.iface));
}

// Of each port, only the first address counts, so that a port with several gets no more ranks.
std::vector<const Port*> best_of(const std::vector<const Port*>& ports, const auto& merit) {
  std::vector<const Port*> best;
  for (const Port* port : ports) {
    if (!best.empty() && merit(*port) > merit(*best.front())) best.clear();
    const auto is_same = [&](const Port* other) { return other->is_same_port(*port); };
    if (best.empty() ||
        (merit(*port) == merit(*best.front()) && std::ranges::none_of(best, is_same)))
      best.push_back(port);
  }
  return best;
}

}  // namespace

std::string Port::text() const {
  std::string text = format("%s:%u", device.c_str(), number);
  if (has_ip()) text += format(" (%s, %s)", interface.c_str(), ip.text().c_str());
  return problem.empty() ? text : text + ": " + problem;
}

// An interface's name in FI_KEEL_IFACE does not ask for soft RoCE, since such a name also chooses
// where TCP goes.
bool is_wanted(const Port& port, const Settings& settings) {
  return !port.is_soft_roce || settings.names_verbs || is_device_named(port, settings.iface);
}

Port choose_port(const std::vector<Port>& ports, const Settings& settings, const Ip& source,
                 const Placement& placement) {
  const std::string& iface = settings.iface;
  std::vector<const Port*> usable;
  std::string seen;
  for (const Port& port : ports) {
    seen += (seen.empty() ? "" : "; ") + port.text();
    if (!port.problem.empty()) continue;
    if (!is_wanted(port, settings)) {
      seen += format(": soft RoCE is used only if asked for, as by FI_KEEL_IFACE=%s",
                     port.device.c_str());
    } else if (iface.empty() || is_named(port, iface)) {
      usable.push_back(&port);
    }
  }
  if (!usable.empty()) {
    const auto is_source = [&](const Port& port) { return port.has_ip() && port.ip == source; };
    const auto speed = [&](const Port& port) {
      return std::tuple(is_source(port), !port.is_soft_roce, port.gigabits, port.has_ip(),
                        port.ip.is_v4());
    };
    // Ties go to the first, so that identical nodes choose the same network. A list in
    // FI_KEEL_IFACE says that its ports reach each other.
    const Port* fastest = best_of(usable, speed).front();
    if (listed_words(iface).size() < 2)
      std::erase_if(usable, [&](const Port* port) { return port->network != fastest->network; });
    const std::vector<const Port*> equal = best_of(usable, [&](const Port& port) {
      return std::tuple(is_source(port), SIZE_MAX - placement.distance_to(port), speed(port));
    });
    return *equal[placement.share(equal.size())];
  }
  if (!iface.empty())
    throw Error(FI_EINVAL, format("FI_KEEL_IFACE=\"%s\" names no usable RDMA port; found: %s",
                                  iface.c_str(), seen.empty() ? "none" : seen.c_str()));
  if (ports.empty()) throw Error(FI_ENODEV, "no RDMA device was found");
  throw Error(FI_ENODEV, "no RDMA device was found that can be used: " + seen);
}

std::vector<Port> choose_rails(const std::vector<Port>& ports, const Settings& settings,
                               const Port& chosen, const Placement& placement) {
  std::vector<const Port*> usable;
  for (const Port& port : ports) {
    const auto is_same = [&](const Port* other) { return other->is_same_port(port); };
    if (may_join(port, settings) && port.ip.is_v4() == chosen.ip.is_v4() &&
        port.is_soft_roce == chosen.is_soft_roce && port.gigabits * kFarSlower >= chosen.gigabits &&
        std::ranges::none_of(usable, is_same))
      usable.push_back(&port);
  }
  const auto own =
      std::ranges::find_if(usable, [&](const Port* port) { return port->is_same_port(chosen); });
  if (own == usable.end()) return {};
  // Equally near ranks have neighbouring ports, so stepping by the number of ranks keeps them
  // apart.
  const size_t count = std::min(usable.size() / placement.ranks, settings.max_rails);
  std::rotate(usable.begin(), own, usable.end());
  std::vector<std::tuple<size_t, bool, size_t>> order;
  for (size_t step = 1; step < usable.size(); ++step)
    order.emplace_back(placement.distance_to(*usable[step]), step % placement.ranks != 0, step);
  std::ranges::sort(order);
  std::vector<Port> rails;
  for (size_t index = 0; index + 1 < count; ++index)
    rails.push_back(*usable[std::get<2>(order[index])]);
  return rails;
}

std::optional<Port> choose_spare(const std::vector<Port>& ports, const Settings& settings,
                                 const Port& chosen) {
  std::vector<const Port*> usable;
  for (const Port& port : ports)
    if (may_join(port, settings) && !port.is_same_port(chosen)) usable.push_back(&port);
  const std::vector<const Port*> best = best_of(usable, [&](const Port& port) {
    return std::tuple(!port.is_soft_roce, port.gigabits, port.device != chosen.device,
                      port.ip.is_v4());
  });
  return best.empty() ? std::nullopt : std::optional(*best.front());
}

bool can_do_without_device(const Settings& settings) {
  if (settings.iface.empty()) return settings.use_shm || settings.use_tcp;
  return settings.use_tcp && std::ranges::any_of(find_interfaces(), [&](const Interface& each) {
           return each.is_named(settings.iface);
         });
}

}  // namespace keel::verbs

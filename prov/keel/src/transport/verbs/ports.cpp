#include "transport/verbs/ports.h"

#include <arpa/inet.h>
#include <net/if.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/files.h"
#include "base/interfaces.h"
#include "base/shortage.h"
#include "transport/verbs/handles.h"

namespace keel::verbs {
namespace {

void add_ports_of(ibv_device* device, std::vector<Port>& ports) {
  Port port;
  port.device = ibv_get_device_name(device);
  const Handle<ibv_context> context(ibv_open_device(device));
  ibv_device_attr limits{};
  if (!context || ibv_query_device(context.get(), &limits) != 0) {
    port.problem = format("it cannot be opened (%s); pass /dev/infiniband into the container",
                          errno_text(errno).c_str());
    ports.push_back(port);
    return;
  }
  for (port.number = 1; port.number <= limits.phys_port_cnt; ++port.number) {
    ibv_port_attr state{};
    ibv_query_port(context.get(), static_cast<uint8_t>(port.number), &state);
    port.link_layer = state.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand";
    const std::string rate =
        read_small_file(format("%s/ports/%u/rate", device->ibdev_path, port.number));
    port.gigabits = std::strtod(rate.c_str(), nullptr);
    port.is_active = state.state == IBV_PORT_ACTIVE;
    // iWARP has no receiver-not-ready retry, which is what paces our senders.
    port.problem = device->transport_type != IBV_TRANSPORT_IB ? "it is neither InfiniBand nor RoCE"
                   : limits.max_srq == 0                      ? "it has no shared receive queues"
                   : !port.is_active ? "the port is not active; check its link"
                                     : "";
    ports.push_back(port);
  }
}

// A link-local IPv6 address means nothing without its interface, which peers do not know.
bool is_candidate(const Interface& interface) {
  return (interface.flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
         (interface.ip.is_v4() || !interface.ip.is_link_local());
}

// The connection manager knows best which port and GID serve an address, so bind to each.
std::vector<Port> addressed_ports(const std::vector<Port>& ports) {
  const auto channel = open_channel();
  std::vector<Port> addressed;
  for (const Interface& each : find_interfaces()) {
    if (!is_candidate(each)) continue;
    const auto id = create_id(*channel, nullptr);
    sockaddr_storage name = each.ip.with_port(0);
    if (rdma_bind_addr(id.get(), reinterpret_cast<sockaddr*>(&name)) != 0 || id->verbs == nullptr)
      continue;
    for (Port port : ports) {
      if (port.device != ibv_get_device_name(id->verbs->device) || port.number != id->port_num)
        continue;
      char gid[INET6_ADDRSTRLEN];
      port.gid = inet_ntop(AF_INET6, &id->route.addr.addr.ibaddr.sgid, gid, sizeof gid);
      port.interface = each.name;
      port.ip = each.ip;
      addressed.push_back(port);
    }
  }
  return addressed;
}

}  // namespace

std::vector<Port> find_ports() {
  std::vector<Port> ports;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(ibv_get_device_list(nullptr),
                                                                     ibv_free_device_list);
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device)
    add_ports_of(*device, ports);
  if (ports.empty()) return ports;

  std::vector<Port> found;
  std::string missing = "it has no IP address; configure one (on InfiniBand, with IPoIB)";
  try {
    found = addressed_ports(ports);
  } catch (const Error& error) {
    if (is_shortage(error)) throw;
    missing = error.text();
  }
  for (Port& port : ports) {
    const auto same = [&](const Port& other) {
      return other.device == port.device && other.number == port.number;
    };
    if (std::any_of(found.begin(), found.end(), same)) continue;
    if (port.problem.empty()) port.problem = missing;
    found.push_back(port);
  }
  std::stable_sort(found.begin(), found.end(), [](const Port& left, const Port& right) {
    return std::tie(left.device, left.number) < std::tie(right.device, right.number);
  });
  return found;
}

}  // namespace keel::verbs

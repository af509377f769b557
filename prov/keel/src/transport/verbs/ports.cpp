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

constexpr int kShallowestQueue = 8;
constexpr uint32_t kSoftRoceVendor = 0xffffff;

std::string text_of(const ibv_gid& gid) {
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(AF_INET6, &gid, text, sizeof text);
}

void describe_port(ibv_context& context, const ibv_device_attr& limits, Port& port) {
  const auto number = static_cast<uint8_t>(port.number);
  ibv_port_attr state{};
  ibv_gid gid{};
  ibv_query_port(&context, number, &state);
  ibv_query_gid(&context, number, 0, &gid);
  read_device(context.device->ibdev_path, port.number, port);
  port.link_layer = state.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand";
  port.gid = text_of(gid);
  port.mtu = 128U << state.active_mtu;
  port.is_active = state.state == IBV_PORT_ACTIVE;
  port.is_soft_roce = limits.vendor_id == kSoftRoceVendor;
  if (port.is_infiniband())
    port.network = format("%llx/%u", gid.global.subnet_prefix, state.sm_lid);
  port.limits = {{"max_qp", limits.max_qp},        {"max_qp_wr", limits.max_qp_wr},
                 {"max_sge", limits.max_sge},      {"max_cqe", limits.max_cqe},
                 {"max_srq", limits.max_srq},      {"max_srq_wr", limits.max_srq_wr},
                 {"max_mr", limits.max_mr},        {"max_mr_size", limits.max_mr_size},
                 {"max_mw", limits.max_mw},        {"max_qp_rd_atom", limits.max_qp_rd_atom},
                 {"max_msg_sz", state.max_msg_sz}, {"device_cap_flags", limits.device_cap_flags}};
  // iWARP ends a connection whose message finds no buffer, and a notice may.
  port.problem = context.device->transport_type != IBV_TRANSPORT_IB
                     ? "it is neither InfiniBand nor RoCE"
                 : limits.max_qp_wr < kShallowestQueue ? "its queues are too short"
                 : !port.is_active                     ? "the port is not active; check its link"
                                                       : "";
}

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
  for (port.number = 1; port.number <= limits.phys_port_cnt; ++port.number)
    describe_port(*context, limits, ports.emplace_back(port));
}

// RoCE is addressed by IP, so a RoCE port with no address cannot be used.
std::string why_unaddressed(const Port& port) {
  const std::string name = read_small_file(format(
      "/sys/class/infiniband/%s/ports/%u/gid_attrs/ndevs/0", port.device.c_str(), port.number));
  for (const Interface& each : find_interfaces())
    if (each.name == name && each.ip.is_link_local() && !each.ip.is_v4())
      return format(
          "%s has only a link-local address, %s, which does not tell a peer which of its "
          "ports to use; give it an IPv4 or a global IPv6 address",
          name.c_str(), each.ip.text().c_str());
  return "it has no IP address; configure one";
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
      Ip subnet = each.ip;
      for (size_t i = 0; i < subnet.bytes.size(); ++i) subnet.bytes[i] &= each.netmask.bytes[i];
      port.network += " " + subnet.text();
      port.gid = text_of(id->route.addr.addr.ibaddr.sgid);
      port.interface = each.name;
      port.netmask = each.netmask;
      port.ip = each.ip;
      addressed.push_back(port);
    }
  }
  return addressed;
}

}  // namespace

std::vector<Port> find_ports() {
  std::vector<Port> ports;
  const Handle<ibv_device*> devices(ibv_get_device_list(nullptr));
  for (ibv_device** device = devices.get(); device != nullptr && *device != nullptr; ++device)
    add_ports_of(*device, ports);
  if (ports.empty()) return ports;

  std::vector<Port> found;
  std::string failure;
  try {
    found = addressed_ports(ports);
  } catch (const Error& error) {
    if (is_shortage(error)) throw;
    failure = error.text();
  }
  for (Port& port : ports) {
    const auto same = [&](const Port& other) { return other.is_same_port(port); };
    if (std::any_of(found.begin(), found.end(), same)) continue;
    // Separate fabrics often have the default prefix, and their managers the same LID.
    if (port.gid.starts_with("fe80::")) port.network = port.text();
    if (port.problem.empty() && !port.is_infiniband())
      port.problem = failure.empty() ? why_unaddressed(port) : failure;
    found.push_back(port);
  }
  std::stable_sort(found.begin(), found.end(), [](const Port& left, const Port& right) {
    return std::tie(left.device, left.number) < std::tie(right.device, right.number);
  });
  return found;
}

}  // namespace keel::verbs

// Finding RDMA ports and choosing one. Needs no verbs header, so that any build can use it.
#pragma once

#include <string>
#include <vector>

#include "base/address.h"
#include "base/settings.h"
#include "transport/nic.h"
#include "transport/verbs/topology.h"

namespace keel::verbs {

// A device port, together with one of its IP addresses if it has any. The address selects the GID.
struct Port : Nic {
  unsigned number = 0;
  std::string interface;
  Ip ip;
  Ip netmask;
  // Ports that agree in this are taken to reach each other.
  std::string network;
  // Why keel cannot use it, or nothing.
  std::string problem;
  bool is_soft_roce = false;
  // What the device says that it can do, for reports.
  std::vector<std::pair<const char*, uint64_t>> limits;

  bool has_ip() const { return !interface.empty(); }
  // A port with several addresses is listed once for each.
  bool is_same_port(const Port& other) const {
    return device == other.device && number == other.number;
  }
  bool is_infiniband() const { return link_layer == "InfiniBand"; }
  std::string text() const;
};

// Throws FI_ENODEV in a build without verbs.
std::vector<Port> find_ports();

// Soft RoCE is slower than TCP and can lose data unnoticed, so a setting must ask for it.
bool is_wanted(const Port& port, const Settings& settings);

// Of the ports that FI_KEEL_IFACE names, or else of those in the fastest one's network: the one
// with the source address, else the nearest, else the fastest. Equal ones are shared out between
// ranks. Throws FI_ENODEV if there is none, and FI_EINVAL if FI_KEEL_IFACE matches none.
Port choose_port(const std::vector<Port>& ports, const Settings& settings, const Ip& source,
                 const Placement& placement = Placement::of_this_thread());

// The best port other than `chosen` that the settings allow and that has an IP address. Of equally
// fast ports, one on another device is preferred.
std::optional<Port> choose_spare(const std::vector<Port>& ports, const Settings& settings,
                                 const Port& chosen);

// This rank's share of the ports that its node's ranks leave free, the nearest first.
std::vector<Port> choose_rails(const std::vector<Port>& ports, const Settings& settings,
                               const Port& chosen,
                               const Placement& placement = Placement::of_this_thread());

// Whether the settings can be met by the other transports alone.
bool can_do_without_device(const Settings& settings);

}  // namespace keel::verbs

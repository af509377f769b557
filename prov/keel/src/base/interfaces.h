// The network interfaces of this network namespace.
#pragma once

#include <string>
#include <vector>

#include "base/address.h"

namespace keel {

// An interface together with one of its addresses.
struct Interface {
  std::string name;
  Ip ip;
  Ip netmask;
  // The IFF_* flags.
  unsigned flags = 0;
  // 0 if the driver does not say.
  unsigned megabits = 0;
  // The kernel knows of a neighbour or a router on this interface.
  bool has_neighbours = false;

  // Whether `list`, a value of FI_KEEL_IFACE, has this interface's name or IP address.
  bool is_named(std::string_view list) const;
  bool has_in_subnet(const Ip& other) const { return is_in_subnet(other, ip, netmask); }
};

// Throws.
std::vector<Interface> find_interfaces();

}  // namespace keel

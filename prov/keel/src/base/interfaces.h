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

  // As FI_KEEL_IFACE names one.
  bool is_named(std::string_view text) const { return text == name || text == ip.text(); }
  bool has_in_subnet(const Ip& other) const;
};

// Throws.
std::vector<Interface> find_interfaces();

}  // namespace keel

// Finding RDMA ports and choosing one. Needs no verbs header, so that any build can use it.
#pragma once

#include <string>
#include <vector>

#include "base/address.h"
#include "base/settings.h"

namespace keel::verbs {

// A device port together with one of its IP addresses, which selects the GID.
struct Port {
  std::string device;
  unsigned number = 0;
  std::string interface;
  Ip ip;
  std::string gid;
  std::string link_layer;
  double gigabits = 0;
  // Why keel cannot use it, or nothing.
  std::string problem;
  bool is_active = false;

  std::string text() const;
};

// Throws FI_ENODEV in a build without verbs.
std::vector<Port> find_ports();

// The port that FI_KEEL_IFACE names, else the one with the source address, else the fastest.
// Throws FI_ENODEV if there is none, and FI_EINVAL if `iface` matches none.
Port choose_port(const std::vector<Port>& ports, const std::string& iface, const Ip& source);

// Whether the settings can be met by the other transports alone.
bool can_do_without_device(const Settings& settings);

}  // namespace keel::verbs

// What the system says of a NIC's port, for fi_info and keel-info.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/error.h"

namespace keel {

struct PciAddress {
  std::string text() const { return format("%04x:%02x:%02x.%x", domain, bus, device, function); }

  uint16_t domain = 0;
  uint8_t bus = 0;
  uint8_t device = 0;
  uint8_t function = 0;
};

// A text is empty where it is not known.
struct Nic {
  std::string device;
  std::string vendor_id;
  std::string device_id;
  std::string driver;
  std::string firmware;
  // Absent for a device that is only software.
  std::optional<PciAddress> pci;
  std::optional<unsigned> numa_node;

  std::string gid;
  std::string link_layer;
  double gigabits = 0;
  unsigned mtu = 0;
  bool is_active = false;
};

}  // namespace keel

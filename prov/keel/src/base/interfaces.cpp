#include "base/interfaces.h"

#include <ifaddrs.h>

#include <cstdlib>
#include <memory>

#include "base/files.h"

namespace keel {

bool Interface::has_in_subnet(const Ip& other) const {
  for (size_t i = 0; i < ip.bytes.size(); ++i)
    if (((ip.bytes[i] ^ other.bytes[i]) & netmask.bytes[i]) != 0) return false;
  return ip.is_v4() == other.is_v4();
}

std::vector<Interface> find_interfaces() {
  ifaddrs* list = nullptr;
  checked(getifaddrs(&list), "list network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(list, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_netmask == nullptr ||
        Ip::of(*each->ifa_addr).is_unspecified())
      continue;
    const std::string speed = read_small_file(format("/sys/class/net/%s/speed", each->ifa_name));
    found.push_back({each->ifa_name, Ip::of(*each->ifa_addr), Ip::of(*each->ifa_netmask),
                     each->ifa_flags,
                     static_cast<unsigned>(std::max(std::strtol(speed.c_str(), nullptr, 10), 0L))});
  }
  return found;
}

}  // namespace keel

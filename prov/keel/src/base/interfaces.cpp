#include "base/interfaces.h"

#include <ifaddrs.h>
#include <net/if_arp.h>
#include <net/route.h>

#include <cstdlib>
#include <fstream>
#include <memory>
#include <set>
#include <sstream>

#include "base/files.h"
#include "base/words.h"

namespace keel {

namespace {

// The interfaces on which the kernel has heard from a neighbour, or knows of a router.
std::set<std::string> find_lively() {
  std::set<std::string> names;
  std::string name;
  std::string other;
  std::string flags;
  std::ifstream neighbours("/proc/net/arp");
  for (std::string line; std::getline(neighbours, line);)
    if (std::istringstream(line) >> other >> other >> flags >> other >> other >> name &&
        (std::strtoul(flags.c_str(), nullptr, 16) & ATF_COM) != 0)
      names.insert(name);
  std::ifstream routes("/proc/net/route");
  for (std::string line; std::getline(routes, line);)
    if (std::istringstream(line) >> name >> other >> other >> flags &&
        (std::strtoul(flags.c_str(), nullptr, 16) & RTF_GATEWAY) != 0)
      names.insert(name);
  return names;
}

}  // namespace

bool Interface::is_named(std::string_view list) const {
  return std::ranges::any_of(
      listed_words(list), [&](std::string_view word) { return word == name || word == ip.text(); });
}

std::vector<Interface> find_interfaces() {
  ifaddrs* list = nullptr;
  checked(getifaddrs(&list), "list network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(list, freeifaddrs);
  const std::set<std::string> lively = find_lively();
  std::vector<Interface> found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_netmask == nullptr ||
        Ip::of(*each->ifa_addr).is_unspecified())
      continue;
    const std::string speed = read_small_file(format("/sys/class/net/%s/speed", each->ifa_name));
    found.push_back({each->ifa_name, Ip::of(*each->ifa_addr), Ip::of(*each->ifa_netmask),
                     each->ifa_flags,
                     static_cast<unsigned>(std::max(std::strtol(speed.c_str(), nullptr, 10), 0L)),
                     lively.contains(each->ifa_name)});
  }
  return found;
}

}  // namespace keel

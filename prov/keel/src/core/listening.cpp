#include "core/listening.h"

#include "base/hash.h"
#include "base/log.h"

namespace keel::core {

// If one transport finds the port taken, all transports start again at another port.
std::vector<association::TransportSlot> listen(std::span<const std::unique_ptr<Driver>> drivers,
                                               const TransportContext& context,
                                               std::optional<uint16_t> service) {
  constexpr PortRange kDynamicPorts{49152, 65535};
  const std::optional<PortRange>& allowed = context.settings.port_range;
  const PortRange range = allowed.value_or(kDynamicPorts);
  const uint64_t start = random_id() % range.size();
  Address& self = context.self;
  self.flags = (service ? Address::kNamed : 0) | (context.auth_key.present() ? Address::kKeyed : 0);
  const Address bare = self;
  for (unsigned tries = 0;; ++tries, self = bare) {
    if (context.is_port_fixed) {
      self.port = service.value_or(0);
    } else if (service || allowed) {
      self.port = static_cast<uint16_t>(range.first + (start + tries) % range.size());
    }
    try {
      std::vector<association::TransportSlot> transports;
      for (const auto& driver : drivers)
        transports.push_back({driver.get(), driver->open(context)});
      if (self.ip.is_unspecified()) self.ip = context.only_ip;
      return transports;
    } catch (const Error& error) {
      if (error.code() != FI_EADDRINUSE || context.is_port_fixed) throw;
      if (tries + 1 < range.size()) continue;
      if (!allowed) throw;
      const std::string text = format(
          "every port of FI_KEEL_PORT_RANGE=%u-%u is taken; each endpoint on a node needs one",
          range.first, range.last);
      log::tell_user(text);
      throw Error(FI_EADDRINUSE, text);
    }
  }
}

}  // namespace keel::core

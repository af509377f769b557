#include "association/agreement.h"

#include <atomic>

#include "base/log.h"

namespace keel::association {
namespace {

struct SharedSetting {
  const char* name;
  const char* unit;
  const char* unset;
  const char* harm;
};
constexpr SharedSetting kSharedSettings[] = {
    {"FI_KEEL_PEER_TIMEOUT", " ms", "unlimited", "one gives up in an outage while the other waits"},
    {"FI_KEEL_TRAFFIC_CLASS", "", "auto", "the two directions go in different classes"},
    {"FI_KEEL_SERVICE_LEVEL", "", "auto", "the two directions go at different levels"}};

// A race between threads can only print a line twice.
std::atomic<bool> has_told_of[std::size(kSharedSettings)];

}  // namespace

SharedSettings SharedSettings::of(const Settings& settings) noexcept {
  return {{settings.peer_timeout != kForEver
               ? static_cast<uint32_t>(settings.peer_timeout / kMillisecond)
               : kUnset,
           settings.traffic_class ? *settings.traffic_class : kUnset,
           settings.service_level ? *settings.service_level : kUnset, kUnset}};
}

void SharedSettings::compare(const SharedSettings& peers,
                             const std::function<std::string()>& peer) const noexcept try {
  for (size_t index = 0; index < std::size(kSharedSettings); ++index) {
    if (values[index] == peers.values[index] || has_told_of[index]) continue;
    const SharedSetting& setting = kSharedSettings[index];
    const auto text_of = [&](uint32_t value) {
      return value != kUnset ? format("%u%s", value, setting.unit) : setting.unset;
    };
    log::tell_user(format("%s=%s here, and %s at %s, so %s. Give all ranks the same", setting.name,
                          text_of(values[index]).c_str(), text_of(peers.values[index]).c_str(),
                          peer().c_str(), setting.harm));
    has_told_of[index] = true;
  }
} catch (const std::bad_alloc&) {
  // The next hello tries again.
}

}  // namespace keel::association

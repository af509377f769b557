// The settings that steer keel, and their names as environment variables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/address.h"
#include "base/clock.h"

namespace keel {

enum class SingleCopy { automatic, on, off };

constexpr size_t kLargestEagerLimit = size_t{512} << 10;

// The links to one peer that a side reads on, the ordered one included.
constexpr size_t kMostRails = 16;

struct PortRange {
  uint16_t first;
  uint16_t last;

  unsigned size() const { return last - first + 1U; }
};

struct Settings {
  bool use_shm = true;
  bool use_verbs = true;
  bool use_tcp = true;
  // FI_KEEL_TRANSPORTS lists verbs by name.
  bool names_verbs = false;
  std::string iface;
  std::optional<PortRange> port_range;
  std::optional<size_t> max_queue_pairs;
  size_t max_rails = 8;
  // The sizes used in striping are multiples of this. Only the simulation changes it.
  size_t stripe_unit = 4096;
  Nanos connect_timeout = 1500 * kMillisecond;
  Nanos peer_timeout = 900 * kSecond;
  std::optional<uint8_t> traffic_class;
  std::optional<uint8_t> service_level;
  std::string shm_dir = "/dev/shm";
  // For an endpoint whose program gives no auth_key.
  AuthKey auth_key;
  SingleCopy single_copy = SingleCopy::automatic;
  std::optional<size_t> eager_limit;
  bool async_progress = true;
  bool huge_pages = true;
  bool print_stats = false;

  std::string cache_monitor = "userfaultfd";
  size_t cache_max_count = 16384;
  std::optional<size_t> cache_max_size;
};

struct SettingSpec {
  const char* variable;
  // The name for fi_param_define, or null for a variable that libfabric itself defines.
  const char* parameter;
  const char* fallback;
  const char* accepted;
  const char* purpose;
  bool (*parse)(std::string_view text, Settings& settings);
};

std::span<const SettingSpec> setting_specs();

// `lookup` returns a variable's text, or null. Throws an Error that names a bad value.
Settings load_settings(const std::function<const char*(const SettingSpec&)>& lookup);

// The complaint about a name that is not a setting's.
std::string unknown_setting(const std::string& name);
// A complaint for each FI_KEEL_* name in `environment` that is not a setting.
std::vector<std::string> unknown_settings(const char* const* environment);

}  // namespace keel

#include "base/settings.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/words.h"

namespace keel {
namespace {

template <class T>
bool assign(std::optional<T> value, T& field) {
  if (value) field = *value;
  return value.has_value();
}

bool parse_transports(std::string_view text, Settings& settings) {
  if (is_one_of(lowered(text), {"auto", "all"})) return true;
  settings.use_shm = settings.use_verbs = settings.use_tcp = false;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(",; +"), text.size());
    const std::string word = lowered(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (word == "shm") {
      settings.use_shm = true;
    } else if (word == "verbs") {
      settings.use_verbs = true;
    } else if (word == "tcp") {
      settings.use_tcp = true;
    } else if (!word.empty()) {
      return false;
    }
  }
  return settings.use_shm || settings.use_verbs || settings.use_tcp;
}

bool parse_port_range(std::string_view text, Settings& settings) {
  if (is_one_of(lowered(text), {"auto", "any"})) return true;
  const auto port_in = [](std::string_view digits) {
    digits = trimmed(digits);
    uint16_t port = 0;
    return std::from_chars(digits.begin(), digits.end(), port).ptr == digits.end() ? port
                                                                                   : uint16_t{0};
  };
  const size_t cut = text.find_first_of("-:,");
  // With no separator, both ends are the whole text.
  const PortRange range{port_in(text.substr(0, cut)), port_in(text.substr(cut + 1))};
  settings.port_range = range;
  return range.first != 0 && range.first <= range.last;
}

bool parse_single_copy(std::string_view text, Settings& settings) {
  if (lowered(text) == "auto") return true;
  const std::optional<bool> on = parse_switch(text);
  if (on) settings.single_copy = *on ? SingleCopy::on : SingleCopy::off;
  return on.has_value();
}

bool parse_eager_limit(std::string_view text, Settings& settings) {
  if (lowered(text) == "auto") return true;
  settings.eager_limit = parse_size(text);
  return settings.eager_limit && *settings.eager_limit <= kLargestEagerLimit;
}

bool parse_iface(std::string_view text, Settings& settings) {
  if (lowered(text) != "auto") settings.iface = text;
  return true;
}

bool parse_shm_dir(std::string_view text, Settings& settings) {
  settings.shm_dir = text;
  return text.starts_with('/');
}

bool parse_monitor(std::string_view text, Settings& settings) {
  settings.cache_monitor = parse_switch(text) == false ? "disabled" : lowered(text);
  return is_one_of(settings.cache_monitor,
                   {"userfaultfd", "uffd", "memhooks", "kdreg2", "import", "disabled"});
}

bool parse_limit(std::string_view text, size_t& field) {
  if (!is_one_of(lowered(text), {"unlimited", "-1"})) return assign(parse_size(text), field);
  field = SIZE_MAX;
  return true;
}

constexpr SettingSpec kSpecs[] = {
    {"FI_KEEL_TRANSPORTS", "transports", "auto", "auto, or a list of shm, verbs and tcp",
     "Transports that may be used; verbs or tcp alone is also used within a node",
     parse_transports},
    {"FI_KEEL_IFACE", "iface", "auto",
     "an RDMA device, device:port, a network interface or its IP address",
     "Where traffic leaves the node; auto is the fastest that reaches the peer", parse_iface},
    {"FI_KEEL_PORT_RANGE", "port_range", "auto",
     "auto, or ports from 1 to 65535 such as 50000-50255",
     "Ports to listen at, for a firewall; each endpoint on a node needs one", parse_port_range},
    {"FI_KEEL_EAGER_LIMIT", "eager_limit", "auto", "auto, or a size from 0 to 512 KiB",
     "Largest message sent before its receive is posted; buffer sizes follow it",
     parse_eager_limit},
    {"FI_KEEL_SINGLE_COPY", "single_copy", "auto", "auto, on or off",
     "Single copy within a node; auto uses it where it measures faster", parse_single_copy},
    {"FI_KEEL_ASYNC_PROGRESS", "async_progress", "on", "on or off",
     "A sleeping thread serves peers while the application computes",
     [](std::string_view text, Settings& settings) {
       return lowered(text) == "auto" || assign(parse_switch(text), settings.async_progress);
     }},
    {"FI_KEEL_SHM_DIR", "shm_dir", "/dev/shm", "an absolute path",
     "Directory where processes in different network namespaces meet", parse_shm_dir},
    {"FI_KEEL_STATS", "stats", "off", "on or off",
     "Print each domain's counters to stderr when it closes",
     [](std::string_view text, Settings& settings) {
       return assign(parse_switch(text), settings.print_stats);
     }},
    {"FI_MR_CACHE_MONITOR", nullptr, "userfaultfd", "userfaultfd, memhooks, kdreg2 or disabled",
     "disabled turns the registration cache off", parse_monitor},
    {"FI_MR_CACHE_MAX_COUNT", nullptr, "16384", "a count, or unlimited",
     "Most registrations kept; 0 turns the cache off",
     [](std::string_view text, Settings& settings) {
       return parse_limit(text, settings.cache_max_count);
     }},
    {"FI_MR_CACHE_MAX_SIZE", nullptr, "unlimited", "a size such as 512 MiB, or unlimited",
     "Most bytes kept registered",
     [](std::string_view text, Settings& settings) {
       return parse_limit(text, settings.cache_max_size);
     }},
};

}  // namespace

std::span<const SettingSpec> setting_specs() { return kSpecs; }

Settings load_settings(const std::function<const char*(const SettingSpec&)>& lookup) {
  Settings settings;
  for (const SettingSpec& spec : kSpecs) {
    const char* text = lookup(spec);
    if (text == nullptr || trimmed(text).empty()) continue;
    if (!spec.parse(trimmed(text), settings))
      throw Error(FI_EINVAL, format("%s=\"%.200s\" is not understood; it accepts %s", spec.variable,
                                    text, spec.accepted));
  }
  return settings;
}

std::vector<std::string> unknown_settings(const char* const* environment) {
  std::string known;
  for (const SettingSpec& spec : kSpecs)
    if (spec.parameter != nullptr) known += std::string(known.empty() ? "" : ", ") + spec.variable;

  std::vector<std::string> complaints;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    const std::string name(entry.substr(0, entry.find('=')));
    const auto has_name = [&](const SettingSpec& spec) { return name == spec.variable; };
    if (lowered(name).starts_with("fi_keel_") &&
        std::none_of(std::begin(kSpecs), std::end(kSpecs), has_name))
      complaints.push_back(format("%.200s is not a setting and is ignored; the settings are %s",
                                  name.c_str(), known.c_str()));
  }
  return complaints;
}

}  // namespace keel

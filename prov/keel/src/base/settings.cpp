#include "base/settings.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/files.h"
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
  for (const std::string_view listed : listed_words(text)) {
    const std::string word = lowered(listed);
    if (word == "shm") {
      settings.use_shm = true;
    } else if (word == "verbs") {
      settings.use_verbs = settings.names_verbs = true;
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

// What an editor or `echo` adds around the key is no part of it.
bool parse_auth_key_file(std::string_view text, Settings& settings) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (lowered(text) == "none") return true;
  const std::string path(text);
  errno = 0;
  const std::string content = read_small_file(path);
  const int failure = errno;
  std::string_view key = content;
  if (key.starts_with(kByteOrderMark)) key.remove_prefix(kByteOrderMark.size());
  key = trimmed(key);
  if (key.empty())
    throw Error(FI_EINVAL, format("FI_KEEL_AUTH_KEY_FILE=\"%.200s\" gives no key: %s", path.c_str(),
                                  failure != 0 ? errno_text(failure).c_str() : "it is empty"));
  settings.auth_key = AuthKey::of(reinterpret_cast<const uint8_t*>(key.data()), key.size());
  return true;
}

bool parse_monitor(std::string_view text, Settings& settings) {
  settings.cache_monitor = parse_switch(text) == false ? "disabled" : lowered(text);
  return is_one_of(settings.cache_monitor,
                   {"userfaultfd", "uffd", "memhooks", "kdreg2", "import", "disabled"});
}

bool is_unlimited(std::string_view text) { return is_one_of(lowered(text), {"unlimited", "-1"}); }

bool parse_limit(std::string_view text, size_t& field) {
  if (!is_unlimited(text)) return assign(parse_size(text), field);
  field = SIZE_MAX;
  return true;
}

// "auto" leaves the field empty.
template <class Number>
bool parse_number(std::string_view text, size_t least, size_t most, std::optional<Number>& field) {
  if (lowered(text) == "auto") return true;
  const std::optional<size_t> value = parse_size(text);
  if (!value || *value < least || *value > most) return false;
  field = static_cast<Number>(*value);
  return true;
}

bool parse_timeout(std::string_view text, Nanos& field) {
  if (lowered(text) == "auto") return true;
  const std::optional<double> seconds = parse_seconds(text);
  if (!seconds || *seconds < 0.1 || *seconds > 86400) return false;
  field = static_cast<Nanos>(*seconds * kSecond);
  return true;
}

constexpr SettingSpec kSpecs[] = {
    {"FI_KEEL_TRANSPORTS", "transports", "auto", "auto, or a list of shm, verbs and tcp",
     "Transports that may be used; verbs or tcp alone is also used within a node",
     parse_transports},
    {"FI_KEEL_IFACE", "iface", "auto",
     "an RDMA device, device:port, a network interface or its IP address, or a list of those",
     "Where traffic leaves the node; auto is the fastest network, and the nearest port on it",
     parse_iface},
    {"FI_KEEL_PORT_RANGE", "port_range", "auto",
     "auto, or ports from 1 to 65535 such as 50000-50255",
     "Ports to listen at, for a firewall; each endpoint on a node needs one", parse_port_range},
    {"FI_KEEL_MAX_QPS", "max_qps", "auto", "auto, unlimited, or a count of 2 or more",
     "Most queue pairs of an endpoint; beyond that, its idlest connection is closed until needed",
     [](std::string_view text, Settings& settings) {
       if (!is_unlimited(text)) return parse_number(text, 2, SIZE_MAX, settings.max_queue_pairs);
       settings.max_queue_pairs = SIZE_MAX;
       return true;
     }},
    {"FI_KEEL_MAX_RAILS", "max_rails", "8", "auto, off, or a count from 1 to 16",
     "Most ports, cables or TCP streams that share a large transfer; 1 turns striping off",
     [](std::string_view text, Settings& settings) {
       std::optional<size_t> count;
       if (!parse_number(text, 1, kMostRails, count)) {
         if (!is_one_of(lowered(text), {"off", "no", "none", "false"})) return false;
         count = 1;
       }
       settings.max_rails = count.value_or(settings.max_rails);
       return true;
     }},
    {"FI_KEEL_CONNECT_TIMEOUT", "connect_timeout", "1500 ms",
     "a time from 100 ms to 24 h, such as 30, 30 s or 2 min",
     "How long verbs goes on trying a peer that it cannot reach, before TCP is tried",
     [](std::string_view text, Settings& settings) {
       return parse_timeout(text, settings.connect_timeout);
     }},
    {"FI_KEEL_PEER_TIMEOUT", "peer_timeout", "15 min",
     "unlimited, or a time from 100 ms to 24 h, such as 30, 30 s or 2 min",
     "How long a peer may be out of reach before the operations that wait for it fail",
     [](std::string_view text, Settings& settings) {
       if (!is_unlimited(text)) return parse_timeout(text, settings.peer_timeout);
       settings.peer_timeout = kForEver;
       return true;
     }},
    {"FI_KEEL_TRAFFIC_CLASS", "traffic_class", "auto", "auto, or a number from 0 to 255",
     "Traffic class (type of service) of verbs traffic; auto is the port's default",
     [](std::string_view text, Settings& settings) {
       return parse_number(text, 0, 255, settings.traffic_class);
     }},
    {"FI_KEEL_SERVICE_LEVEL", "service_level", "auto", "auto, or a number from 0 to 15",
     "Service level of verbs traffic; auto is the one that the route gives",
     [](std::string_view text, Settings& settings) {
       return parse_number(text, 0, 15, settings.service_level);
     }},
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
    {"FI_KEEL_HUGE_PAGES", "huge_pages", "on", "on or off",
     "Buffers that large transfers use again and again are moved into huge pages",
     [](std::string_view text, Settings& settings) {
       return lowered(text) == "auto" || assign(parse_switch(text), settings.huge_pages);
     }},
    {"FI_KEEL_SHM_DIR", "shm_dir", "/dev/shm", "an absolute path",
     "Directory where processes in different network namespaces meet", parse_shm_dir},
    {"FI_KEEL_AUTH_KEY_FILE", "auth_key_file", "none", "the path of a file that holds a key",
     "The auth_key of endpoints whose program gives none", parse_auth_key_file},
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
    {"FI_MR_CACHE_MAX_SIZE", nullptr, "auto", "auto, a size such as 512 MiB, or unlimited",
     "Most bytes kept registered; auto is a quarter of the memory",
     [](std::string_view text, Settings& settings) {
       return lowered(text) == "auto" || parse_limit(text, settings.cache_max_size.emplace());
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

std::string unknown_setting(const std::string& name) {
  std::string known;
  for (const SettingSpec& spec : kSpecs)
    if (spec.parameter != nullptr) known += std::string(known.empty() ? "" : ", ") + spec.variable;
  return format("%.200s is not a setting and is ignored; the settings are %s", name.c_str(),
                known.c_str());
}

std::vector<std::string> unknown_settings(const char* const* environment) {
  std::vector<std::string> complaints;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    const std::string name(entry.substr(0, entry.find('=')));
    const auto has_name = [&](const SettingSpec& spec) { return name == spec.variable; };
    if (lowered(name).starts_with("fi_keel_") &&
        std::none_of(std::begin(kSpecs), std::end(kSpecs), has_name))
      complaints.push_back(unknown_setting(name));
  }
  return complaints;
}

}  // namespace keel

#include "base/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <initializer_list>

#include "base/error.h"

namespace keel {
namespace {

// Quotes and carriage returns survive in values that come from job files.
std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kPadding = " \t\r\n\"'";
  const size_t first = text.find_first_not_of(kPadding);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kPadding) - first + 1);
}

std::string lowered(std::string_view text) {
  std::string lower(trimmed(text));
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::find(choices.begin(), choices.end(), word) != choices.end();
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lowered(text);
  if (is_one_of(word, {"1", "on", "yes", "y", "true", "enable", "enabled"})) return true;
  if (is_one_of(word, {"0", "off", "no", "n", "false", "disable", "disabled"})) return false;
  return std::nullopt;
}

template <class T>
bool assign(std::optional<T> value, T& field) {
  if (value) field = *value;
  return value.has_value();
}

bool parse_transports(std::string_view text, Settings& settings) {
  settings.use_shm = settings.use_verbs = false;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(",; +"), text.size());
    const std::string word = lowered(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (word == "shm") {
      settings.use_shm = true;
    } else if (word == "verbs") {
      settings.use_verbs = true;
    } else if (!word.empty()) {
      return false;
    }
  }
  return settings.use_shm || settings.use_verbs;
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
    {"FI_KEEL_TRANSPORTS", "transports", "shm,verbs", "a list of shm and verbs",
     "Transports that may be used; verbs alone forces verbs within a node", parse_transports},
    {"FI_KEEL_IFACE", "iface", "auto",
     "an RDMA device, device:port, a network interface or its IP address",
     "Where verbs traffic leaves; auto is the fastest active port", parse_iface},
    {"FI_KEEL_EAGER_LIMIT", "eager_limit", "auto", "auto, or a size from 0 to 512 KiB",
     "Largest message sent before its receive is posted; buffer sizes follow it",
     parse_eager_limit},
    {"FI_KEEL_SINGLE_COPY", "single_copy", "auto", "auto, on or off",
     "Single copy within a node; auto uses it where it measures faster", parse_single_copy},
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

std::optional<size_t> parse_size(std::string_view text) {
  const std::string word = lowered(text);
  const char* const end = word.data() + word.size();
  const bool hexadecimal = word.starts_with("0x");
  size_t whole = 0;
  auto [rest, failure] =
      std::from_chars(word.data() + (hexadecimal ? 2 : 0), end, whole, hexadecimal ? 16 : 10);
  if (failure != std::errc()) return std::nullopt;

  double fraction = 0;
  if (rest != end && *rest == '.' && !hexadecimal) {
    double place = 1;
    for (++rest; rest != end && *rest >= '0' && *rest <= '9'; ++rest)
      fraction += (*rest - '0') * (place /= 10);
  }

  std::string_view unit = trimmed({rest, end});
  size_t scale = 1;
  const size_t power =
      unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit[0]);
  if (power != std::string_view::npos) {
    scale <<= 10 * (power + 1);
    unit.remove_prefix(unit.substr(1).starts_with('i') ? 2 : 1);
  }
  if (!is_one_of(unit, {"", "b", "byte", "bytes"})) return std::nullopt;
  if (whole > SIZE_MAX / scale || (scale == 1 && fraction != 0)) return std::nullopt;
  return whole * scale + static_cast<size_t>(fraction * static_cast<double>(scale));
}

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

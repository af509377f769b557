#include "base/settings_files.h"

#include <sys/stat.h>

#include <atomic>
#include <boost/algorithm/string/replace.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <boost/property_tree/ini_parser.hpp>
#include <cstring>
#include <sstream>

#include "base/error.h"
#include "base/files.h"
#include "base/words.h"

namespace keel {
namespace {

constexpr size_t kLongestSettingsFile = 1 << 20;

// It is never freed, since settings are named in lines that are printed at exit.
std::atomic<const SettingsFiles*> usual_files{nullptr};

// Editors on Windows save UTF-16 too.
std::string as_utf8(std::string bytes) {
  if (bytes.starts_with("\xfe\xff"))
    for (size_t at = 0; at + 1 < bytes.size(); at += 2) std::swap(bytes[at], bytes[at + 1]);
  if (bytes.starts_with("\xff\xfe")) {
    std::u16string wide(bytes.size() / 2, u'\0');
    std::memcpy(wide.data(), bytes.data(), 2 * wide.size());
    bytes = boost::locale::conv::utf_to_utf<char>(wide);
  }
  // Files that have been joined have a byte-order mark at each one's start.
  boost::replace_all(bytes, "\xef\xbb\xbf", "");
  boost::replace_all(bytes, "\r\n", "\n");
  std::ranges::replace(bytes, '\r', '\n');
  return bytes;
}

// The name may lack FI_KEEL_, and may follow "export ", as in a shell script.
const SettingSpec* spec_named(const std::string& written) {
  std::string name = lowered(written);
  if (name.starts_with("export ")) name = trimmed(std::string_view(name).substr(7));
  std::ranges::replace(name, '-', '_');
  for (const SettingSpec& spec : setting_specs())
    if (const std::string full = lowered(spec.variable); full == name || full == "fi_keel_" + name)
      return &spec;
  return nullptr;
}

// The value without its quotes or a trailing comment. Nothing if the quotes are wrong.
std::optional<std::string> value_in(std::string_view text) {
  if (text.starts_with('"') || text.starts_with('\'')) {
    const size_t end = text.find(text.front(), 1);
    const std::string_view rest =
        end != std::string_view::npos ? trimmed(text.substr(end + 1)) : "?";
    if (rest.find_first_of("#;") != 0 && !rest.empty()) return {};
    return std::string(text.substr(1, end - 1));
  }
  size_t end = text.find_first_of("#;");
  while (end != std::string_view::npos && end != 0 && !trimmed(text.substr(end - 1, 1)).empty())
    end = text.find_first_of("#;", end + 1);
  return std::string(trimmed(text.substr(0, end)));
}

}  // namespace

bool is_given(const char* text) noexcept { return text != nullptr && !trimmed(text).empty(); }

std::vector<std::string> SettingsFiles::usual_paths() {
  std::vector<std::string> paths{"/etc/keel.conf"};
  if (paths.front() != KEEL_SYSCONF_DIR "/keel.conf")
    paths.emplace_back(KEEL_SYSCONF_DIR "/keel.conf");
  if (const char* folder = secure_getenv("XDG_CONFIG_HOME"); is_given(folder)) {
    paths.push_back(folder + std::string("/keel.conf"));
  } else if (const char* home = secure_getenv("HOME"); is_given(home)) {
    paths.push_back(home + std::string("/.config/keel.conf"));
  }
  return paths;
}

// If two threads read the files at once, one thread's result is dropped.
const SettingsFiles& SettingsFiles::usual() {
  const SettingsFiles* known = usual_files.load();
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<const SettingsFiles>(usual_paths());
  return *(usual_files.compare_exchange_strong(known, fresh.get()) ? fresh.release() : known);
}

const SettingsFiles* SettingsFiles::if_read() noexcept { return usual_files.load(); }

SettingsFiles::SettingsFiles(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    // A failed stat is no error: a process that has changed its user may be denied the former
    // user's home.
    struct stat facts {};
    if (stat(path.c_str(), &facts) != 0 || S_ISCHR(facts.st_mode)) continue;
    if (!S_ISREG(facts.st_mode) || std::cmp_greater(facts.st_size, kLongestSettingsFile))
      throw Error(FI_EINVAL, path + " is not a plain file of at most 1 MiB");
    std::istringstream text(as_utf8(read_whole_file(path, static_cast<size_t>(facts.st_size))));
    unsigned number = 0;
    for (std::string line; std::getline(text, line);)
      add_line(line, format("%s:%u", path.c_str(), ++number));
  }
}

// Boost's parser gets each line alone, since it keeps no line numbers and refuses a repeated name.
void SettingsFiles::add_line(const std::string& text, const std::string& place) {
  const auto bad_line = [&](const std::string& cause) {
    return Error(FI_EINVAL, format("%s: %s in \"%.100s\"; write NAME = VALUE", place.c_str(),
                                   cause.c_str(), text.c_str()));
  };
  if (text.find('\0') != std::string::npos) throw bad_line("a null byte");
  boost::property_tree::ptree parsed;
  try {
    std::istringstream line(text);
    boost::property_tree::read_ini(line, parsed);
  } catch (const boost::property_tree::ini_parser_error& error) {
    throw bad_line(boost::replace_last_copy(error.message(), " in line", ""));
  }
  for (const auto& [name, node] : parsed) {
    const std::optional<std::string> value = value_in(node.data());
    if (!value) throw bad_line("a quote that does not end the value");
    if (const SettingSpec* spec = spec_named(name)) {
      lines_[spec] = {*value, place};
    } else {
      complaints_.push_back(place + ": " + unknown_setting(name));
    }
  }
}

const SettingsFiles::Line* SettingsFiles::find(const SettingSpec& spec) const noexcept {
  const auto found = lines_.find(&spec);
  return found != lines_.end() && is_given(found->second.value.c_str()) ? &found->second : nullptr;
}

Settings SettingsFiles::load(
    const std::function<const char*(const SettingSpec&)>& from_environment) const {
  const Line* line = nullptr;
  try {
    return load_settings([&](const SettingSpec& spec) {
      const char* text = from_environment(spec);
      line = is_given(text) ? nullptr : find(spec);
      return line != nullptr ? line->value.c_str() : text;
    });
  } catch (const Error& error) {
    if (line == nullptr) throw;
    throw Error(error.code(), line->place + ": " + error.text());
  }
}

}  // namespace keel

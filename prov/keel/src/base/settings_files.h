// Settings from a site's file or a user's. The environment overrides both.
#pragma once

#include <map>

#include "base/settings.h"

namespace keel {

class SettingsFiles {
 public:
  struct Line {
    std::string value;
    // As in "/etc/keel.conf:3".
    std::string place;
  };

  // The site's, and then the user's.
  static std::vector<std::string> usual_paths();
  // The files at `usual_paths`, read once for the process. Throws what the constructor throws; the
  // next call then tries again.
  static const SettingsFiles& usual();
  // Null until `usual` has succeeded. It allocates nothing.
  static const SettingsFiles* if_read() noexcept;

  // A later line or file overrides an earlier one. A file need not exist. Throws an Error that
  // names the file if it cannot be read, and the line too if that is not of the form NAME = VALUE.
  explicit SettingsFiles(const std::vector<std::string>& paths);

  // Null if no line gives the setting a value.
  const Line* find(const SettingSpec& spec) const noexcept;
  // `from_environment` returns a variable's text, or null. Throws an Error that names a bad value,
  // and its line if it has one.
  Settings load(const std::function<const char*(const SettingSpec&)>& from_environment) const;
  // One for each line with a name that is no setting's.
  const std::vector<std::string>& complaints() const { return complaints_; }

 private:
  void add_line(const std::string& text, const std::string& place);

  std::map<const SettingSpec*, Line> lines_;
  std::vector<std::string> complaints_;
};

// Whether a variable has a value. An empty one is as good as none.
bool is_given(const char* text) noexcept;

}  // namespace keel

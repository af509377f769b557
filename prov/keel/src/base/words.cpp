#include "base/words.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdint>

namespace keel {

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

std::vector<std::string_view> listed_words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(",; +"), text.size());
    if (end != 0) words.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

bool list_allows(std::string_view list, std::string_view name) {
  const bool excludes = list.starts_with('^');
  return list.empty() ||
         (std::ranges::count(listed_words(list.substr(excludes ? 1 : 0)), name) != 0) != excludes;
}

std::string shell_quoted(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-+=.,/:").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (!word.empty() && std::all_of(word.begin(), word.end(), is_plain)) return word;
  return "'" + boost::replace_all_copy(word, "'", R"('\'')") + "'";
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lowered(text);
  if (is_one_of(word, {"1", "on", "yes", "y", "true", "enable", "enabled"})) return true;
  if (is_one_of(word, {"0", "off", "no", "n", "false", "disable", "disabled"})) return false;
  return std::nullopt;
}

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

std::optional<double> parse_seconds(std::string_view text) {
  const std::string word = lowered(text);
  const char* const end = word.data() + word.size();
  double count = 0;
  const auto [rest, failure] = std::from_chars(word.data(), end, count);
  if (failure != std::errc() || !std::isfinite(count)) return std::nullopt;
  const std::string_view unit = trimmed({rest, end});
  if (is_one_of(unit, {"ms", "msec", "milliseconds"})) return count / 1000;
  if (is_one_of(unit, {"", "s", "sec", "secs", "second", "seconds"})) return count;
  if (is_one_of(unit, {"m", "min", "mins", "minute", "minutes"})) return count * 60;
  if (is_one_of(unit, {"h", "hour", "hours"})) return count * 3600;
  return std::nullopt;
}

}  // namespace keel

// Values as people write them.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace keel {

std::string_view trimmed(std::string_view text);
// The text in lower case, and trimmed.
std::string lowered(std::string_view text);
bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices);
// The words of "a,b" or "a, b".
std::vector<std::string_view> listed_words(std::string_view text);
// libfabric and Open MPI both take a list of names, or with "^" a list of those to leave out.
bool list_allows(std::string_view list, std::string_view name);

// Quotes a word for a POSIX shell, if it needs that.
std::string shell_quoted(const std::string& word);

std::optional<bool> parse_switch(std::string_view text);
// "65536", "0x10000", "64k", "64 KiB" and "0.0625 MB" are the same: all units are binary.
std::optional<size_t> parse_size(std::string_view text);
// "90", "90 s", "1.5min" and "90000 ms" are the same.
std::optional<double> parse_seconds(std::string_view text);

}  // namespace keel

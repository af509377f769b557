// Members, numbers and operations in words.
#pragma once

#include "info/job/job.h"

namespace keel::info::job {

// In rising order.
using Indices = std::vector<Index>;

// As in "0-2, 5", or with few enough ranges "0-2, 5 and 12 more". The numbers are in rising order.
std::string ranges_of(const std::vector<int>& numbers, size_t most_ranges = 6);
std::string ranges_of(const Job& job, const Indices& members, size_t most_ranges = 6);
// As in "rank 3" and "ranks 0-2". The second says where they are: "rank 3 (host2, pid 54)".
std::string name_of(const Job& job, const Indices& members);
std::string full_name_of(const Job& job, const Indices& members);
// As in "left and right (198.51.100.1, 198.51.100.2)".
std::string name_of(const Route& route);
// Its path, or that it is out of use.
std::string path_of(const Route& route);

// As in "tag 7", and "in a receive with tag 7".
std::string tag_of(const Operation& operation);
std::string place_of(const Operation& operation, bool with_tag = true);

// With three digits, as in "1.25 M", "1.25 MB" and "1.25 ms"; and as in "41 s" and "12%".
std::string count_text(double count);
std::string bytes_text(double bytes);
std::string time_text(double seconds);
std::string percent_text(double share);

}  // namespace keel::info::job

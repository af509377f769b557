// A lack of memory or descriptors is a reason to wait. Only one that lasts becomes an error.
#pragma once

#include <optional>

#include "base/clock.h"
#include "base/error.h"
#include "base/handles.h"

namespace keel {

constexpr Nanos kShortagePatience = 10 * kSecond;

// Whether the same attempt may succeed later.
bool is_shortage(const Error& error);
// The error for a shortage that has lasted, which names the resource.
Error lasting_shortage(const Error& cause) noexcept;
// Empty if no connection is pending. Throws only if one is, and a shortage prevents accepting it.
UniqueFd accept_or_throw_shortage(const UniqueFd& listener, const char* action);

// Times a run of failed attempts.
class ShortageTimer {
 public:
  // Failures further apart belong to different runs.
  explicit ShortageTimer(Nanos longest_gap = 3 * kSecond) : longest_gap_(longest_gap) {}

  // Returns whether the run of failures has now lasted for kShortagePatience.
  bool note_failure(Nanos time) {
    if (!last_ || time - *last_ > longest_gap_) first_ = time;
    last_ = time;
    return has_lasted(time);
  }
  bool has_lasted(Nanos time) const {
    return last_ && time - *last_ <= longest_gap_ && *last_ - first_ >= kShortagePatience;
  }
  void reset() { last_.reset(); }

 private:
  const Nanos longest_gap_;
  Nanos first_ = 0;
  std::optional<Nanos> last_;
};

}  // namespace keel

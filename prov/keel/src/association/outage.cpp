// Waiting for a peer that cannot be reached. Silence does not count as the peer's death until it
// has lasted for FI_KEEL_PEER_TIMEOUT.
#include "association/associations.h"
#include "association/outage_report.h"
#include "base/log.h"

namespace keel::association {
namespace {

constexpr Nanos kSilenceToTell = 10 * kSecond;

std::string in_words(Nanos time) {
  return time < kSecond         ? format("%.3g ms", static_cast<double>(time) / kMillisecond)
         : time < 120 * kSecond ? format("%.3g s", static_cast<double>(time) / kSecond)
                                : format("%.4g min", static_cast<double>(time) / (60 * kSecond));
}

}  // namespace

Outage& Associations::begin_outage(Association& association, const Error& cause,
                                   Nanos silence) noexcept {
  move_to(in_outage_, *association.connection);
  note_backlog();
  std::optional<Outage>& outage = association.connection->outage;
  return outage ? *outage
                : outage.emplace(Outage{clock.now() - silence, silence, run_time_, false, false,
                                        false, cause});
}

// An attempt outlasts `longest_attempt_` only while the peer's host answers and its process does
// not run, which is not silence.
void Associations::count_silence(Association& association) const noexcept {
  Outage& outage = *association.outage();
  outage.silence +=
      std::min(run_time_ - std::exchange(outage.counted_at, run_time_), longest_attempt_);
}

void Associations::wait_out(Association& association, const Error& cause) noexcept {
  const Outage& outage = begin_outage(association, cause);
  count_silence(association);
  if (outage.silence < peer_timeout_) return try_later(association, cause);
  Error timeout(FI_EHOSTUNREACH);
  try {
    timeout = {FI_EHOSTUNREACH, "silent for " + in_words(peer_timeout_) +
                                    " (FI_KEEL_PEER_TIMEOUT): " + cause.what()};
  } catch (const std::bad_alloc&) {
    // The code alone must do.
  }
  if (association.has_begun()) return lose(association, timeout, Fate::failed);
  forget(association);
  user.out_of_reach(association, timeout);
}

void Associations::tell_of_silence(Association& association) noexcept {
  Outage& outage = *association.outage();
  if (outage.silence + run_time_ - outage.counted_at < kSilenceToTell ||
      std::exchange(outage.was_told, true))
    return;
  tell_of(News::silence, [&] {
    return format("%s has been silent for %s: %s. Waiting for it %s (FI_KEEL_PEER_TIMEOUT)",
                  user.describe(association).c_str(), in_words(kSilenceToTell).c_str(),
                  (association.last_obstacle ? association.last_obstacle : outage.cause).what(),
                  peer_timeout_ == kForEver ? "without limit"
                                            : ("for up to " + in_words(peer_timeout_)).c_str());
  });
}

// Called only once the peer has acknowledged packets, or there are none to replay. So an outage
// outlasts a link that comes up and then carries nothing, as when large packets are dropped.
void Associations::end_outage(Association& association) noexcept {
  association.search().failures = 0;
  const std::optional<Outage> outage = std::exchange(association.connection->outage, {});
  const Error cause = std::exchange(association.last_obstacle, {});
  // A first connection that only fell back to the next transport has a message of its own.
  if (!outage || (!outage->follows_break && !cause) ||
      (outage->is_wrong_first_path && !outage->was_told))
    return;
  const Nanos length = clock.now() - outage->began;
  ++stats.outages_survived;
  ++association.outages_survived;
  stats.outage_ms += static_cast<uint64_t>(length / kMillisecond);
  note_outage(length);
  tell_of(outage->was_told ? News::end_of_silence : News::recovery, [&] {
    return format("%s is reached again after %s, by %s; the fault was: %s",
                  user.describe(association).c_str(), in_words(length).c_str(),
                  transports[association.transport].driver->title(), outage->cause.what());
  });
}

}  // namespace keel::association

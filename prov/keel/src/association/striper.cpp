#include "association/striper.h"

#include <cmath>

namespace keel::association {
namespace {

// A long read is dealt out as it goes, in pieces that take this long, so that it follows the rates.
constexpr double kPieceTime = 25 * kMillisecond;
// These three sizes are in units of `unit_`. A new rail may be slow, so its pieces start small and
// double.
constexpr size_t kFirstPiece = 32;
// A link that is alone gains nothing from pieces, except that a new rail can join in.
constexpr size_t kLonePiece = 1024;
// A rail may have this much under way whatever its rate, since rates include the round trip.
constexpr size_t kLeastBacklog = 2048;
// The weight of the past, at each piece.
constexpr double kRateMemory = 0.75;

}  // namespace

Striper::Striper(Link& ordered, Clock clock, size_t unit) : clock_(clock), unit_(unit) {
  rails.push_back({ordered});
}

void Striper::add(LocalBuffer to, RemoteBuffer from, uint64_t buffer, unsigned streams,
                  void* request) {
  std::list<Read> fresh;
  fresh.push_back({to, from, buffer, streams, request, clock_.now()});
  fresh.front().undealt.push_back({&fresh.front(), {0, to.size}});
  reads_.splice(reads_.end(), fresh);
}

Striper::Rail* Striper::find(const Link& link) noexcept {
  const auto found =
      std::ranges::find_if(rails, [&](const Rail& rail) { return &rail.link == &link; });
  return found != rails.end() ? &*found : nullptr;
}

// Nothing if the rail has no part in that read.
RemoteBuffer Striper::key_for(const Rail& rail, const Read& read) const noexcept {
  if (&rail == &rails.front()) return read.from;
  const auto key = rail.keys.find(read.buffer);
  const bool takes_part =
      key != rail.keys.end() && rail.stream < read.streams && rail.link.state == Link::State::ready;
  return takes_part ? key->second : RemoteBuffer();
}

// A new rail is taken to be as fast as the ordered link.
double Striper::rate_of(const Rail& rail) const noexcept {
  return rail.carried != 0 ? rail.rate() : rails.front().carried != 0 ? rails.front().rate() : 1;
}

Nanos Striper::expected_time(const Rail& rail) const noexcept {
  return static_cast<Nanos>(static_cast<double>(rail.pieces.front().range.size()) / rate_of(rail));
}

// A piece that is late shows that the rail is slower now.
double Striper::rate_at(const Rail& rail, Nanos time) const noexcept {
  if (rail.pieces.empty() || time - rail.busy_since <= expected_time(rail)) return rate_of(rail);
  return static_cast<double>(rail.pieces.front().range.size()) /
         static_cast<double>(time - rail.busy_since);
}

// The time until the rail has finished the pieces that it has.
double Striper::wait_for(const Rail& rail, Nanos time) const noexcept {
  return std::max(0.0, static_cast<double>(rail.queued) / rate_at(rail, time) -
                           static_cast<double>(time - rail.busy_since));
}

// The time in which the rails would finish the read together. A rail that is busy for longer gets
// no share, and leaving it out shortens the time, so this repeats until the time stops falling.
double Striper::time_to_finish(const Read& read, Nanos time) const noexcept {
  double undealt = 0;
  for (const Piece& piece : read.undealt) undealt += static_cast<double>(piece.range.size());
  for (double finish = INFINITY;;) {
    double bytes = undealt;
    double rate = 0;
    for (const Rail& rail : rails) {
      if (!key_for(rail, read) || wait_for(rail, time) > finish) continue;
      bytes += wait_for(rail, time) * rate_at(rail, time);
      rate += rate_at(rail, time);
    }
    if (rate == 0 || bytes / rate >= finish) return finish;
    finish = bytes / rate;
  }
}

// Gives each rail at most one piece. Returns whether any was offered one.
bool Striper::deal_round(Read& read, Nanos time) noexcept {
  const double finish = time_to_finish(read, time);
  const bool is_alone =
      std::ranges::count_if(rails, [&](const Rail& rail) { return !!key_for(rail, read); }) == 1;
  bool has_dealt = false;
  for (Rail& rail : rails) {
    if (read.undealt.empty() || !key_for(rail, read)) continue;
    const double share = (finish - wait_for(rail, time)) * rate_at(rail, time);
    const auto timely = static_cast<size_t>(rate_at(rail, time) * kPieceTime);
    const auto own = static_cast<size_t>(std::ranges::count(rail.pieces, &read, &Piece::read));
    if (share < 0 || own == DirectIo::kReadsPerKey ||
        rail.queued >= std::max(kLeastBacklog * unit_, 2 * timely))
      continue;
    const size_t largest = std::max((is_alone ? kLonePiece : kFirstPiece) * unit_,
                                    std::min<size_t>(timely, rail.carried));
    // Rounding up leaves no tiny remainder, and keeps a slow rail measured.
    start(rail, read, (std::min(static_cast<size_t>(share), largest - 1) / unit_ + 1) * unit_,
          time);
    has_dealt = true;
  }
  return has_dealt;
}

// Reads are served in order, so that the first is not held up by those behind it.
void Striper::deal() noexcept {
  const Nanos time = clock_.now();
  for (auto each = reads_.begin(); each != reads_.end();) {
    const auto read = each++;
    while (!read->undealt.empty() && deal_round(*read, time)) continue;
    if (read->undealt.empty()) continue;
    if (std::ranges::any_of(rails, [&](const Rail& rail) { return !!key_for(rail, *read); }))
      return;
    if (read->in_flight == 0) ended_.splice(ended_.end(), reads_, read);
  }
}

void Striper::start(Rail& rail, Read& read, size_t size, Nanos time) noexcept {
  try {
    Range& rest = read.undealt.front().range;
    if (size < rest.size()) {
      read.undealt.push_front({&read, {rest.start, rest.start + size}});
      rest.start += size;
    }
  } catch (const std::bad_alloc&) {
    // The range goes as one piece.
  }
  Piece& piece = read.undealt.front();
  const Direct outcome = rail.link.direct->read(read.to.part(piece.range),
                                                key_for(rail, read) + piece.range.start, &piece);
  if (outcome == Direct::refused) {
    &rail == &rails.front() ? void(read.from = {}) : void(rail.keys.erase(read.buffer));
    return;
  }
  if (rail.pieces.empty()) rail.busy_since = time;
  rail.queued += piece.range.size();
  ++read.in_flight;
  rail.pieces.splice(rail.pieces.end(), read.undealt, read.undealt.begin());
}

bool Striper::finish(const Link& link, const void* token) noexcept {
  Rail* rail = find(link);
  if (rail == nullptr) return false;
  const auto piece =
      std::ranges::find_if(rail->pieces, [&](const Piece& each) { return &each == token; });
  if (piece == rail->pieces.end()) return false;
  const Nanos time = clock_.now();
  const size_t size = piece->range.size();
  rail->queued -= size;
  rail->carried += size;
  rail->recent_bytes = kRateMemory * rail->recent_bytes + static_cast<double>(size);
  rail->recent_time = kRateMemory * rail->recent_time +
                      static_cast<double>(time - std::exchange(rail->busy_since, time));
  Read& read = *piece->read;
  rail->pieces.erase(piece);
  if (--read.in_flight == 0 && read.undealt.empty())
    ended_.splice(ended_.end(), reads_,
                  std::ranges::find_if(reads_, [&](const Read& each) { return &each == &read; }));
  return true;
}

std::optional<Striper::Ended> Striper::take_ended() noexcept {
  if (ended_.empty()) return {};
  const Read& read = ended_.front();
  const Nanos time = clock_.now();
  const Ended ended{read.request, read.undealt.empty(), read.to.size, read.streams,
                    time - std::max(read.began, std::exchange(last_end_, time))};
  ended_.pop_front();
  return ended;
}

void Striper::remove(Rail& rail) noexcept {
  while (!rail.pieces.empty()) {
    Read& read = *rail.pieces.back().read;
    --read.in_flight;
    read.undealt.splice(read.undealt.begin(), rail.pieces, std::prev(rail.pieces.end()));
  }
  rails.remove_if([&](const Rail& each) { return &each == &rail; });
}

}  // namespace keel::association

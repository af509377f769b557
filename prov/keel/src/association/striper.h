// Divides large reads among the links to one peer, so that all finish at the same time.
//
// Each link gets pieces by the rate that it has shown. Only the reader takes part: the peer has
// given it a key on each link, and serves whatever is read.
#pragma once

#include <list>
#include <map>

#include "transport/link.h"

namespace keel::association {

class Striper {
  struct Read;
  struct Piece {
    Read* read;
    Range range;
  };

 public:
  // A link, and its measured rate. `rails.front()` is the association's ordered link.
  struct Rail {
    // In bytes per nanosecond, or 0 until a piece has come.
    double rate() const { return recent_bytes / std::max(recent_time, 1.0); }

    Link& link;
    size_t route = 0;
    // Its place among the connections on that route.
    unsigned stream = 0;
    // By the number that the peer has given each buffer.
    std::map<uint64_t, RemoteBuffer> keys{};
    std::list<Piece> pieces{};
    size_t queued = 0;
    // When the first of `pieces` got the link to itself.
    Nanos busy_since = 0;
    uint64_t carried = 0;
    double recent_bytes = 0;
    double recent_time = 0;
  };

  struct Ended {
    void* request;
    // If false, no link could read the rest.
    bool is_whole;
    size_t size;
    unsigned streams;
    // Since this read began, or since the read before it ended if that is later.
    Nanos elapsed;
  };

  // Sizes are multiples of `unit`. Throws std::bad_alloc.
  Striper(Link& ordered, Clock clock, size_t unit);

  // Queues a read for `deal`, on `streams` streams of each route. Throws std::bad_alloc.
  void add(LocalBuffer to, RemoteBuffer from, uint64_t buffer, unsigned streams, void* request);
  // Starts the pieces that the rails have room for.
  void deal() noexcept;
  // Returns false if `token` is not a piece on this link.
  bool finish(const Link& link, const void* token) noexcept;
  std::optional<Ended> take_ended() noexcept;
  bool is_idle() const { return reads_.empty(); }

  Rail* find(const Link& link) noexcept;
  // The rail's link must have stopped using its pieces, which the other rails then get.
  void remove(Rail& rail) noexcept;
  // How long the rail's first piece should take.
  Nanos expected_time(const Rail& rail) const noexcept;
  double rate_at(const Rail& rail, Nanos time) const noexcept;

  std::list<Rail> rails;

 private:
  struct Read {
    LocalBuffer to;
    RemoteBuffer from;
    uint64_t buffer;
    unsigned streams;
    void* request;
    Nanos began;
    std::list<Piece> undealt{};
    size_t in_flight = 0;
  };

  RemoteBuffer key_for(const Rail& rail, const Read& read) const noexcept;
  double rate_of(const Rail& rail) const noexcept;
  double wait_for(const Rail& rail, Nanos time) const noexcept;
  double time_to_finish(const Read& read, Nanos time) const noexcept;
  bool deal_round(Read& read, Nanos time) noexcept;
  void start(Rail& rail, Read& read, size_t size, Nanos time) noexcept;

  const Clock clock_;
  const size_t unit_;
  std::list<Read> reads_;
  std::list<Read> ended_;
  Nanos last_end_ = 0;
};

}  // namespace keel::association

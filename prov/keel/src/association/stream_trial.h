// Finds out whether more connections on one route are faster, as where a cloud caps each flow.
//
// A trial compares the number of streams in use with its double, or with its half. The two numbers
// take turns, so that a change of load favours neither, and the larger must win every round.
#pragma once

#include <cstddef>

#include "base/clock.h"

namespace keel::association {

class StreamTrial {
 public:
  // The streams to have open on each route.
  unsigned wanted() const { return is_on() ? more_ : kept_; }
  // The streams of each route that the next read is to use.
  unsigned in_use() const { return !is_on() ? kept_ : turn_ % 2 == 0 ? more_ : fewer_; }

  // Begins a trial if one is due. `most` is the limit of streams for a route.
  void consider(Nanos time, unsigned most);
  // A read on so many streams has had the rails to itself for `elapsed`.
  void record(unsigned streams, size_t bytes, Nanos elapsed, Nanos time);

 private:
  bool is_on() const { return more_ != 0; }
  void end(bool has_more_won, Nanos time);

  unsigned kept_ = 1;
  unsigned most_ = 1;
  unsigned fewer_ = 0;
  unsigned more_ = 0;
  // Turn 0 only warms the new streams up.
  unsigned turn_ = 0;
  size_t bytes_ = 0;
  Nanos elapsed_ = 0;
  double rate_of_fewer_ = 0;
  bool tries_half_ = false;
  // The trials in a row that have changed nothing.
  unsigned doublings_ = 0;
  Nanos next_ = 0;
};

}  // namespace keel::association

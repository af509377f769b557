// Chooses where a large payload waits for its reader, from how long real packets take.
//
// Reusing a line that the reader's core still holds can cost four times as much as copying to
// it, and between sockets or chiplets even memory is closer than the other core's cache. Where
// neither is so, the small ring disturbs the caches least. So the writer tries each now and
// then, and the reader, who sees both halves of the cost, names the leader.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace keel::shm {

enum class Staging : uint32_t {
  // The pair's own ring.
  ring,
  // The writer's bounce buffer, which is long enough to have left the reader's core when it comes
  // round.
  bounce,
  // The same, written past the caches.
  streamed,
};
#ifdef __x86_64__
constexpr uint32_t kStagings = 3;
#else
constexpr uint32_t kStagings = 2;
#endif

// A bounce buffer that lay idle has left the caches, and only a whole lap would show its true cost.
// A trial that long is too dear, so a cold bounce buffer is trusted to improve, and has to prove it
// in the lead.
constexpr float kColdDiscount = 0.66F;

// The writer's half.
class StagingTrials {
 public:
  struct Plan {
    Staging staging;
    bool timed;
  };

  Plan plan(Staging leader) const;
  void count(uint32_t size);

 private:
  // A link that carries less than this never touches the bounce buffer.
  int32_t until_trial_ = 1 << 20;
  int32_t interval_ = 128 << 10;
  int32_t trial_left_ = 0;
  int32_t until_sample_ = 0;
  uint32_t on_trial_ = kStagings - 1;
};

// The reader's half.
class StagingJudge {
 public:
  struct Sample {
    Staging staging;
    size_t size;
    // Writing it and fetching it.
    Nanos elapsed;
    Nanos taken_at;
    // All that the link has read from the bounce buffer so far.
    uint32_t bounce_bytes;
  };

  void record(const Sample& sample);
  Staging leader() const { return leader_; }

 private:
  float cost_of(Staging staging) const;

  Staging leader_ = Staging::ring;
  // The latest times per byte, newest first; 0 until there is one.
  std::array<std::array<float, 3>, kStagings> costs_{};
  Nanos last_sample_ = 0;
  // `bounce_bytes` when the bounce buffer was last seen to lie idle.
  uint32_t cold_from_ = 0;
};

}  // namespace keel::shm

#include <algorithm>
#include <list>
#include <random>

#include "fabtests/harness/runner.h"
#include "match/posted.h"
#include "match/unexpected.h"

using namespace keel::match;

namespace {

bool matches(const Pattern& pattern, uint64_t tag, const void* source) {
  return (tag | pattern.ignore) == (pattern.tag | pattern.ignore) &&
         (pattern.source == nullptr || pattern.source == source);
}

// The model is the two lists that own the entries, searched from the front.
class Trial {
 public:
  explicit Trial(unsigned seed)
      : random_(seed), tags_(2 + seed * 7 % 90), mask_count_(1 + seed % std::size(kMasks)) {}

  void run() {
    for (int phase = 0; phase < 20; ++phase) {
      // Each phase leans to one side, so that either queue grows long.
      const unsigned posts = 5 + random_() % 90;
      for (int step = 0; step < 200; ++step) {
        random_() % 100 < posts ? post() : arrive();
        if (random_() % 20 == 0) cancel();
      }
    }
  }

  size_t matched = 0;

 private:
  static constexpr uint64_t kMasks[] = {0, 1,    UINT64_MAX,        0xf0,
                                        3, 0x55, uint64_t{1} << 63, 0xffffffff};

  uint64_t tag() { return random_() % tags_ | uint64_t{random_() % 2} << 63; }
  const void* source() { return &sources_[random_() % std::size(sources_)]; }

  void post() {
    const Pattern pattern{tag(), kMasks[random_() % mask_count_],
                          random_() % 3 == 0 ? nullptr : source()};
    const auto expected = std::find_if(
        unexpected_.begin(), unexpected_.end(),
        [&](const Unexpected& each) { return matches(pattern, each.tag, each.source); });
    CHECK(messages_.find(pattern) == (expected != unexpected_.end() ? &*expected : nullptr));
    if (expected == unexpected_.end()) {
      posted_.emplace_back().pattern = pattern;
      return receives_.add(posted_.back());
    }
    // Otherwise it was only a peek.
    if (random_() % 8 == 0) return;
    messages_.remove(*expected);
    unexpected_.erase(expected);
    ++matched;
  }

  void arrive() {
    // Runs of messages in the order of their receives make the queue skip its index.
    const bool in_order = !posted_.empty() && matched / 40 % 2 == 0;
    const uint64_t value = in_order ? posted_.front().pattern.tag : tag();
    const void* sender = in_order && posted_.front().pattern.source != nullptr
                             ? posted_.front().pattern.source
                             : source();
    const auto expected = std::find_if(posted_.begin(), posted_.end(), [&](const Posted& each) {
      return matches(each.pattern, value, sender);
    });
    CHECK(receives_.find(value, sender) == (expected != posted_.end() ? &*expected : nullptr));
    if (expected == posted_.end()) {
      Unexpected& message = unexpected_.emplace_back();
      message.tag = value;
      message.source = sender;
      return messages_.add(message);
    }
    PostedQueue::remove(*expected);
    posted_.erase(expected);
    ++matched;
  }

  void cancel() {
    if (posted_.empty()) return;
    const auto chosen = std::next(posted_.begin(), static_cast<long>(random_() % posted_.size()));
    PostedQueue::remove(*chosen);
    posted_.erase(chosen);
  }

  std::mt19937 random_;
  const uint64_t tags_;
  const size_t mask_count_;
  const char sources_[4] = {};
  PostedQueue receives_;
  UnexpectedQueue messages_;
  std::list<Posted> posted_;
  std::list<Unexpected> unexpected_;
};

}  // namespace

TEST(the_queues_agree_with_a_plain_list_model) {
  for (unsigned seed = 0; seed < 48; ++seed) {
    Trial trial(seed);
    trial.run();
    CHECK_THAT(trial.matched, >, 200);
  }
}

// The decoys change their tags behind the queue's back, which only a search from the front or a
// rebuilt index would see.
TEST(eight_masks_find_unexpected_messages_without_looking_at_others) {
  constexpr uint64_t kCount = 2000;
  constexpr size_t kMasks = 8;
  const char source = 0;
  std::vector<Unexpected> messages(kCount);
  UnexpectedQueue queue;
  for (uint64_t i = 0; i < kCount; ++i) queue.add(messages[i] = {i << 16, &source});
  const auto pattern_for = [&](uint64_t i) {
    return Pattern{i << 16, (uint64_t{1} << i % kMasks) - 1,
                   i / kMasks % 2 == 0 ? &source : nullptr};
  };
  for (uint64_t i = kCount; i-- > kCount - 400;) {
    if (i < kCount - 2 * kMasks) messages[100].tag = i << 16;
    CHECK(queue.find(pattern_for(i)) == &messages[i]);
    queue.remove(messages[i]);
  }
}

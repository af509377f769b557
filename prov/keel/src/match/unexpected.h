// The unexpected messages. A receive finds the earliest that it takes, in constant time.
//
// Each family of receives has an index of its own, outside the messages. An index is filled only
// as its family searches, and learns of removals only when it meets them. So neither adding nor
// removing a message costs more when there are more families.
#pragma once

#include <cstddef>
#include <vector>

#include "match/pattern.h"

namespace keel::match {

// A message, as the queue sees it.
struct Unexpected {
  uint64_t tag;
  const void* source;
  // The initialiser also lets a derived type use the padding that follows.
  uint32_t position = 0;
};

class UnexpectedQueue {
 public:
  bool empty() const { return count_ == 0; }
  // Throws std::bad_alloc, having changed nothing.
  void add(Unexpected& message);
  void remove(Unexpected& message) noexcept;
  // Without memory for an index, it searches from the front.
  Unexpected* find(const Pattern& pattern) noexcept { return empty() ? nullptr : search(pattern); }

  // Oldest first.
  template <class Visitor>
  void each(Visitor visit) const {
    for (Unexpected* message : slots_)
      if (message != nullptr) visit(*message);
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  // For each hash of a key, the positions of its messages, as a circular list in order of arrival.
  struct Index {
    struct Bucket {
      // 0 marks a bucket that has never been used.
      uint32_t hash = 0;
      uint32_t last = kNone;
    };

    uint32_t hash_of(uint64_t tag, const void* source) const;
    Bucket& bucket_for(uint32_t hash);
    // Indexes the next position of `slots_`. `message` is null if that slot is vacant.
    void extend(const Unexpected* message);
    void grow();

    Family family;
    uint64_t last_used = 0;
    std::vector<Bucket> buckets;
    size_t buckets_used = 0;
    // For each indexed position, its successor in its circular list.
    std::vector<uint32_t> next;
  };

  Unexpected* search(const Pattern& pattern) noexcept;
  Unexpected* scan(const Pattern& pattern, size_t from, size_t to) const;
  Unexpected* search_index(Index& index, const Pattern& pattern);
  Index& index_for(Family family);
  void compact() noexcept;

  size_t count_ = 0;
  // In order of arrival, with null for a message that has gone. `first_` skips the leading nulls.
  std::vector<Unexpected*> slots_;
  size_t first_ = 0;
  std::vector<Index> indexes_;
  uint64_t searches_ = 0;
};

}  // namespace keel::match

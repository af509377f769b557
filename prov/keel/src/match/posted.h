// The posted receives. An arriving message finds the earliest that takes it, with one look-up for
// each family in use.
#pragma once

#include <memory>
#include <vector>

#include "base/list.h"
#include "match/keyed_queues.h"

namespace keel::match {

// A receive, as the queue sees it. While it is not posted, its hook is free for other lists.
struct Posted : QueueNode, BaseHook {
  Pattern pattern;
  uint64_t serial;
  // Null until it is indexed.
  KeyedQueues* index;
};

// No call throws: without memory for the index, the queue is searched from the front.
class PostedQueue {
 public:
  void add(Posted& receive) noexcept {
    add_unindexed(receive);
    if (is_indexing()) update_index();
  }
  // Leaves indexing the receive to the next search.
  void add_unindexed(Posted& receive) noexcept {
    receive.index = nullptr;
    receives_.push_back(receive);
  }
  bool is_indexing() const { return in_order_ < kTrustedRun; }

  static void remove(Posted& receive) noexcept {
    if (receive.index != nullptr) [[unlikely]]
      receive.index->remove(receive);
    receive.unlink();
  }

  Posted* find(uint64_t tag, const void* source) noexcept {
    // This takes fewer instructions than `empty`.
    if (receives_.begin() == receives_.end()) return nullptr;
    // `search` resets this count.
    ++in_order_;
    if (!receives_.front().pattern.takes(tag, source)) [[unlikely]]
      return search(tag, source);
    return &receives_.front();
  }

  // Oldest first.
  Queue<Posted>& all() { return receives_; }
  // Frees the tables that a burst has left large and empty.
  void trim() noexcept;

 private:
  struct Group {
    Family family;
    KeyedQueues queues;
  };

  // While messages come in the order of their receives, the index is left until it is needed.
  static constexpr uint64_t kTrustedRun = 16;

  // Returns whether every receive is now indexed.
  bool update_index() noexcept;
  Posted* search(uint64_t tag, const void* source) noexcept;
  KeyedQueues& queues_for(Family family);

  uint64_t in_order_ = kTrustedRun;
  Queue<Posted> receives_;
  std::vector<std::unique_ptr<Group>> groups_;
  uint64_t next_serial_ = 0;
};

}  // namespace keel::match

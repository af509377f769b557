// Pairs receives with messages, in the order of each, in constant time.
//
// Receives that ignore the same tag bits and agree on whether they name a source form a family.
// Within a family a match is an exact look-up. Applications use few families.
#pragma once

#include <memory>
#include <vector>

#include "base/list.h"
#include "proto/keyed_queues.h"

namespace keel::proto {

struct Family {
  uint64_t ignore = 0;
  bool any_source = false;

  MatchKey key_for(uint64_t tag, const void* source) const {
    return {tag & ~ignore, any_source ? nullptr : source};
  }
  bool operator==(const Family&) const = default;
};

struct Pattern {
  uint64_t tag;
  uint64_t ignore;
  // Null for any.
  const void* source;

  Family family() const { return {ignore, source == nullptr}; }
  MatchKey key() const { return {tag & ~ignore, source}; }
};

// A receive, as the matcher sees it.
struct Wanted {
  QueueNode node;
  Pattern pattern;
  uint64_t serial;
  KeyedQueues* queues;
  ListHook hook;
};

// A message without a receive, as the matcher sees it.
struct Waiting {
  static constexpr size_t kIndexes = 4;

  QueueNode nodes[kIndexes];
  uint64_t tag;
  const void* source;
  ListHook hook;
};

class Matcher {
 public:
  void add(Wanted& wanted) {
    wanted.queues = &queues_for(wanted.pattern.family());
    wanted.node.key = wanted.pattern.key();
    wanted.serial = next_serial_++;
    wanted.queues->push_back(wanted.node);
    wanted_.push_back(wanted);
  }

  static void remove(Wanted& wanted) {
    wanted.queues->remove(wanted.node);
    wanted.hook.unlink();
  }

  // The earliest receive that takes this message.
  Wanted* find_wanted(uint64_t tag, const void* source) {
    Wanted* earliest = nullptr;
    for (const auto& group : groups_) {
      if (group->queues.empty()) continue;
      auto* found =
          reinterpret_cast<Wanted*>(group->queues.front(group->family.key_for(tag, source)));
      if (found != nullptr && (earliest == nullptr || found->serial < earliest->serial))
        earliest = found;
    }
    return earliest;
  }

  void add(Waiting& waiting);
  void remove(Waiting& waiting);
  // The earliest message that this receive takes.
  Waiting* find_waiting(const Pattern& pattern) {
    return waiting_count_ == 0 ? nullptr : search_waiting(pattern);
  }

  // Both are in order of arrival.
  List<Wanted>& wanted() { return wanted_; }
  List<Waiting>& waiting() { return waiting_; }

 private:
  struct Group {
    Family family;
    KeyedQueues queues;
  };
  // The waiting messages as one family sees them. Built when that family first meets a long
  // queue, and dropped when the queue empties.
  struct Index {
    Family family;
    KeyedQueues queues;
    // 0 while it is not in use.
    uint64_t last_used = 0;
  };

  KeyedQueues& queues_for(Family family) {
    for (const auto& group : groups_)
      if (group->family == family) return group->queues;
    return add_group(family);
  }
  KeyedQueues& add_group(Family family);
  Waiting* search_waiting(const Pattern& pattern);
  size_t build_index(Family family);
  void enter(size_t index, Waiting& waiting);

  std::vector<std::unique_ptr<Group>> groups_;
  uint64_t next_serial_ = 1;
  size_t waiting_count_ = 0;
  List<Wanted> wanted_;
  List<Waiting> waiting_;
  Index indexes_[Waiting::kIndexes];
};

}  // namespace keel::proto

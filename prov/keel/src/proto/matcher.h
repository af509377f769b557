// Pairs receives with messages, in the order of each, in constant time.
//
// Receives that ignore the same tag bits and agree on whether they name a source form a family.
// Within a family a match is an exact look-up. Applications use few families.
#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "base/list.h"
#include "proto/keyed_queues.h"

namespace keel::proto {

struct Family {
  uint64_t ignore = 0;
  bool any_source = false;

  MatchKey key_for(uint64_t tag, const void* source) const {
    // The rotation puts the lowest bits that count where the table looks for runs.
    return {std::rotr(tag & ~ignore, std::countr_one(ignore)), any_source ? nullptr : source};
  }
  bool operator==(const Family&) const = default;
};

struct Pattern {
  uint64_t tag;
  uint64_t ignore;
  // Null for any.
  const void* source;

  Family family() const { return {ignore, source == nullptr}; }
  MatchKey key() const { return family().key_for(tag, source); }
  bool takes(uint64_t message_tag, const void* sender) const {
    return ((message_tag ^ tag) & ~ignore) == 0 && (source == nullptr || source == sender);
  }
};

// A receive, as the matcher sees it.
struct Wanted {
  QueueNode node;
  Pattern pattern;
  uint64_t serial;
  // Null until it is indexed.
  KeyedQueues* queues = nullptr;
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
    wanted_.push_back(wanted);
    if (in_order_ < kTrustedRun) index_wanted();
  }

  static void remove(Wanted& wanted) {
    if (wanted.queues != nullptr) wanted.queues->remove(wanted.node);
    wanted.hook.unlink();
  }

  // The earliest receive that takes this message.
  Wanted* find_wanted(uint64_t tag, const void* source) {
    if (wanted_.empty()) return nullptr;
    if (!wanted_.front().pattern.takes(tag, source)) return search_wanted(tag, source);
    ++in_order_;
    return &wanted_.front();
  }

  void add(Waiting& waiting);
  void remove(Waiting& waiting);
  bool has_waiting() const { return waiting_count_ != 0; }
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

  // While messages come in the order of their receives, the index is left until it is needed.
  static constexpr uint64_t kTrustedRun = 16;

  void index_wanted();
  Wanted* search_wanted(uint64_t tag, const void* source);
  KeyedQueues& queues_for(Family family);
  Waiting* search_waiting(const Pattern& pattern);
  size_t build_index(Family family);
  void enter(size_t index, Waiting& waiting);

  std::vector<std::unique_ptr<Group>> groups_;
  uint64_t next_serial_ = 1;
  uint64_t in_order_ = 0;
  size_t waiting_count_ = 0;
  List<Wanted> wanted_;
  List<Waiting> waiting_;
  Index indexes_[Waiting::kIndexes];
};

}  // namespace keel::proto

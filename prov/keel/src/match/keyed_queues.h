// A hash table of first-in, first-out queues whose nodes live in their elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "match/pattern.h"

namespace keel::match {

struct QueueNode {
  MatchKey key;
  // The next queue in the bucket. Valid only in the first node of a queue.
  QueueNode* chain;
  // In the first node of a queue, the pointer that leads to this node. Null in the other nodes.
  QueueNode** place;
  // A queue is a circular list.
  QueueNode* next;
  QueueNode* previous;
};

// Unlike a general container, it keeps runs of tags in runs of buckets, which holds the cost of
// a match flat after the table has outgrown the processor's caches.
class KeyedQueues {
 public:
  bool empty() const { return queue_count_ == 0; }
  QueueNode* front(MatchKey key) { return *place_of(key); }

  // Throws std::bad_alloc, having changed nothing.
  void push_back(QueueNode& node) {
    if (queue_count_ == buckets_.size()) [[unlikely]]
      grow();
    QueueNode** place = place_of(node.key);
    if (QueueNode* first = *place) {
      node.place = nullptr;
      node.next = first;
      node.previous = first->previous;
      first->previous = node.previous->next = &node;
    } else {
      node.next = node.previous = &node;
      link(node, place, nullptr);
      ++queue_count_;
    }
  }

  void remove(QueueNode& node) {
    if (node.next == &node) {
      *node.place = node.chain;
      if (node.chain != nullptr) node.chain->place = node.place;
      --queue_count_;
      return;
    }
    if (node.place != nullptr) link(*node.next, node.place, node.chain);
    node.previous->next = node.next;
    node.next->previous = node.previous;
  }

  size_t bucket_count() const { return buckets_.size(); }

 private:
  static constexpr size_t kFirstSize = 64;

  static void link(QueueNode& first, QueueNode** place, QueueNode* following) {
    *place = &first;
    first.place = place;
    first.chain = following;
    if (following != nullptr) following->place = &first.chain;
  }

  size_t bucket_of(MatchKey key) const {
    const auto source = reinterpret_cast<uintptr_t>(key.source);
    const __uint128_t product = __uint128_t{(key.tag >> 6) ^ (source << 20)} * 0x9e3779b97f4a7c15;
    return (key.tag + (static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product))) &
           mask_;
  }

  QueueNode** place_of(MatchKey key) {
    QueueNode** place = &buckets_[bucket_of(key)];
    while (*place != nullptr && (*place)->key != key) place = &(*place)->chain;
    return place;
  }

  [[gnu::noinline]] void grow() {
    std::vector<QueueNode*> old(4 * buckets_.size());
    old.swap(buckets_);
    mask_ = buckets_.size() - 1;
    for (QueueNode* first : old) {
      while (first != nullptr) {
        QueueNode*& bucket = buckets_[bucket_of(first->key)];
        QueueNode* following = first->chain;
        link(*first, &bucket, bucket);
        first = following;
      }
    }
  }

  std::vector<QueueNode*> buckets_ = std::vector<QueueNode*>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  size_t queue_count_ = 0;
};

}  // namespace keel::match

#include "proto/matcher.h"

namespace keel::proto {
namespace {

// Every arrival looks at every group, so unused ones do not pile up.
constexpr size_t kGroupsKept = 8;
// Up to here, looking through the queue is cheaper than keeping an index.
constexpr size_t kShortQueue = 4;

}  // namespace

// The receives that are not indexed yet are the newest.
void Matcher::index_wanted() {
  auto each = wanted_.end();
  while (each != wanted_.begin() && std::prev(each)->queues == nullptr) --each;
  for (; each != wanted_.end(); ++each) {
    KeyedQueues& queues = queues_for(each->pattern.family());
    each->node.key = each->pattern.key();
    each->serial = next_serial_++;
    queues.push_back(each->node);
    each->queues = &queues;
  }
}

Wanted* Matcher::search_wanted(uint64_t tag, const void* source) {
  in_order_ = 0;
  if (wanted_.back().queues == nullptr) index_wanted();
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

inline KeyedQueues& Matcher::queues_for(Family family) {
  for (const auto& group : groups_)
    if (group->family == family) return group->queues;
  if (groups_.size() >= kGroupsKept)
    std::erase_if(groups_, [](const auto& group) { return group->queues.empty(); });
  return groups_.emplace_back(std::make_unique<Group>(Group{family, {}}))->queues;
}

void Matcher::enter(size_t index, Waiting& waiting) {
  waiting.nodes[index].key = indexes_[index].family.key_for(waiting.tag, waiting.source);
  indexes_[index].queues.push_back(waiting.nodes[index]);
}

void Matcher::add(Waiting& waiting) {
  for (size_t index = 0; index < Waiting::kIndexes; ++index)
    if (indexes_[index].last_used != 0) enter(index, waiting);
  waiting_.push_back(waiting);
  ++waiting_count_;
}

void Matcher::remove(Waiting& waiting) {
  waiting.hook.unlink();
  --waiting_count_;
  for (size_t index = 0; index < Waiting::kIndexes; ++index) {
    if (indexes_[index].last_used == 0) continue;
    indexes_[index].queues.remove(waiting.nodes[index]);
    if (waiting_count_ == 0) indexes_[index].last_used = 0;
  }
}

Waiting* Matcher::search_waiting(const Pattern& pattern) {
  const Family family = pattern.family();
  size_t index = 0;
  while (index < Waiting::kIndexes &&
         (indexes_[index].last_used == 0 || indexes_[index].family != family))
    ++index;

  if (index == Waiting::kIndexes) {
    // Receives usually come in the order of their messages.
    size_t seen = 0;
    for (Waiting& waiting : waiting_) {
      if (pattern.takes(waiting.tag, waiting.source)) return &waiting;
      if (++seen == kShortQueue) break;
    }
    if (seen == waiting_count_) return nullptr;
    index = build_index(family);
  }
  indexes_[index].last_used = next_serial_++;
  QueueNode* node = indexes_[index].queues.front(pattern.key());
  return node == nullptr ? nullptr : reinterpret_cast<Waiting*>(node - index);
}

size_t Matcher::build_index(Family family) {
  size_t index = 0;
  for (size_t other = 1; other < Waiting::kIndexes; ++other)
    if (indexes_[other].last_used < indexes_[index].last_used) index = other;
  if (!indexes_[index].queues.empty()) indexes_[index].queues.clear();
  indexes_[index].last_used = 0;
  indexes_[index].family = family;
  for (Waiting& waiting : waiting_) enter(index, waiting);
  return index;
}

}  // namespace keel::proto

#include "match/posted.h"

namespace keel::match {
namespace {

// Every search looks at every group, so unused ones do not pile up.
constexpr size_t kGroupsKept = 8;
constexpr size_t kBucketsKept = 16384;

}  // namespace

inline KeyedQueues& PostedQueue::queues_for(Family family) {
  for (const auto& group : groups_)
    if (group->family == family) return group->queues;
  if (groups_.size() >= kGroupsKept)
    std::erase_if(groups_, [](const auto& group) { return group->queues.empty(); });
  return groups_.emplace_back(std::make_unique<Group>(Group{family, {}}))->queues;
}

// The receives that are not indexed yet are the newest.
bool PostedQueue::update_index() noexcept {
  auto each = receives_.end();
  while (each != receives_.begin() && std::prev(each)->index == nullptr) --each;
  try {
    for (; each != receives_.end(); ++each) {
      KeyedQueues& queues = queues_for(each->pattern.family());
      each->key = each->pattern.key();
      each->serial = next_serial_++;
      queues.push_back(*each);
      each->index = &queues;
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

Posted* PostedQueue::search(uint64_t tag, const void* source) noexcept {
  in_order_ = 0;
  if (receives_.back().index == nullptr && !update_index()) [[unlikely]] {
    for (Posted& receive : receives_)
      if (receive.pattern.takes(tag, source)) return &receive;
    return nullptr;
  }
  Posted* earliest = nullptr;
  for (const auto& group : groups_) {
    if (group->queues.empty()) continue;
    auto* found = static_cast<Posted*>(group->queues.front(group->family.key_for(tag, source)));
    if (found != nullptr && (earliest == nullptr || found->serial < earliest->serial))
      earliest = found;
  }
  return earliest;
}

void PostedQueue::trim() noexcept {
  std::erase_if(groups_, [](const auto& group) {
    return group->queues.empty() && group->queues.bucket_count() > kBucketsKept;
  });
}

}  // namespace keel::match

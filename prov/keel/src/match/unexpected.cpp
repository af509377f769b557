#include "match/unexpected.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/assert.h"
#include "base/hash.h"

namespace keel::match {
namespace {

// Up to this many slots, a scan is cheaper than keeping an index.
constexpr size_t kShortQueue = 8;
// Sixteen ignore masks, each with and without a source. Beyond that, the least recently used index
// is dropped.
constexpr size_t kMostIndexes = 32;
constexpr size_t kFirstBuckets = 64;
constexpr size_t kVacanciesTolerated = 64;
constexpr size_t kSlotsKept = 16384;

}  // namespace

uint32_t UnexpectedQueue::Index::hash_of(uint64_t tag, const void* source) const {
  const MatchKey key = family.key_for(tag, source);
  const auto hash =
      static_cast<uint32_t>(mix(key.tag ^ mix(reinterpret_cast<uintptr_t>(key.source))));
  return std::max(hash, 1U);
}

UnexpectedQueue::Index::Bucket& UnexpectedQueue::Index::bucket_for(uint32_t hash) {
  const size_t mask = buckets.size() - 1;
  size_t at = hash & mask;
  while (buckets[at].hash != hash && buckets[at].hash != 0) at = (at + 1) & mask;
  return buckets[at];
}

void UnexpectedQueue::Index::grow() {
  const std::vector<Bucket> old = std::exchange(buckets, std::vector<Bucket>(2 * buckets.size()));
  for (const Bucket& bucket : old)
    if (bucket.hash != 0) bucket_for(bucket.hash) = bucket;
}

void UnexpectedQueue::Index::extend(const Unexpected* message) {
  if (4 * buckets_used >= 3 * buckets.size()) grow();
  const auto position = static_cast<uint32_t>(next.size());
  next.push_back(position);
  if (message == nullptr) return;
  const uint32_t hash = hash_of(message->tag, message->source);
  Bucket& bucket = bucket_for(hash);
  if (std::exchange(bucket.hash, hash) == 0) ++buckets_used;
  if (bucket.last != kNone) std::swap(next[position], next[bucket.last]);
  bucket.last = position;
}

void UnexpectedQueue::add(Unexpected& message) {
  if (slots_.size() == kNone) throw std::bad_alloc();
  message.position = static_cast<uint32_t>(slots_.size());
  slots_.push_back(&message);
  ++count_;
}

void UnexpectedQueue::remove(Unexpected& message) noexcept {
  KEEL_ASSERT(slots_[message.position] == &message);
  slots_[message.position] = nullptr;
  if (--count_ == 0 || slots_.size() > 2 * count_ + kVacanciesTolerated) return compact();
  while (slots_[first_] == nullptr) ++first_;
}

// At least half of the slots are vacant, so the cost of compacting and of rebuilding the indexes is
// amortised over the removals.
void UnexpectedQueue::compact() noexcept {
  indexes_.clear();
  std::erase(slots_, nullptr);
  first_ = 0;
  for (size_t at = 0; at < slots_.size(); ++at) slots_[at]->position = static_cast<uint32_t>(at);
  // shrink_to_fit keeps the old memory if it cannot allocate.
  if (slots_.capacity() > std::max(kSlotsKept, 4 * count_)) slots_.shrink_to_fit();
}

Unexpected* UnexpectedQueue::scan(const Pattern& pattern, size_t from, size_t to) const {
  for (size_t at = from; at < to; ++at)
    if (slots_[at] != nullptr && pattern.takes(slots_[at]->tag, slots_[at]->source))
      return slots_[at];
  return nullptr;
}

Unexpected* UnexpectedQueue::search(const Pattern& pattern) noexcept {
  // Receives usually come in the order of their messages.
  const size_t near = std::min(first_ + kShortQueue, slots_.size());
  if (Unexpected* found = scan(pattern, first_, near); found != nullptr || near == slots_.size())
    return found;
  try {
    return search_index(index_for(pattern.family()), pattern);
  } catch (const std::bad_alloc&) {
    return scan(pattern, near, slots_.size());
  }
}

UnexpectedQueue::Index& UnexpectedQueue::index_for(Family family) {
  auto index = std::ranges::find(indexes_, family, &Index::family);
  if (index == indexes_.end()) {
    if (indexes_.size() == kMostIndexes)
      indexes_.erase(std::ranges::min_element(indexes_, {}, &Index::last_used));
    indexes_.push_back({family, 0, std::vector<Index::Bucket>(kFirstBuckets), 0, {}});
    index = std::prev(indexes_.end());
  }
  index->last_used = ++searches_;
  return *index;
}

Unexpected* UnexpectedQueue::search_index(Index& index, const Pattern& pattern) {
  uint32_t& last = index.bucket_for(index.hash_of(pattern.tag, pattern.source)).last;
  while (last != kNone && slots_[index.next[last]] == nullptr) {
    const uint32_t gone = index.next[last];
    index.next[last] = index.next[gone];
    if (gone == last) last = kNone;
  }
  // The oldest message in the list matches, unless another key has the same hash.
  for (uint32_t at = last; at != kNone; at = at != last ? at : kNone) {
    at = index.next[at];
    if (Unexpected* found = scan(pattern, at, at + 1)) return found;
  }
  for (size_t at = index.next.size(); at < slots_.size(); index.extend(slots_[at++]))
    if (Unexpected* found = scan(pattern, at, at + 1)) return found;
  return nullptr;
}

}  // namespace keel::match

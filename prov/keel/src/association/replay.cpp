#include "association/replay.h"

#include <algorithm>

namespace keel::association {
namespace {

// 1 KiB holds a few small packets, which is all that most peers have outstanding. 8 KiB holds an
// inject, and the largest size holds any packet.
constexpr uint32_t kBlockSizes[] = {1 << 10, 8 << 10, kLargestPacketLimit + 64};

constexpr uint64_t kFewPackets = 8;

size_t kind_for(size_t room) {
  return static_cast<size_t>(std::ranges::lower_bound(kBlockSizes, room) - kBlockSizes);
}

}  // namespace

ReplayBlock* ReplayPool::take(size_t room) noexcept {
  const size_t kind = kind_for(room);
  if (spare_[kind].empty()) {
    try {
      spare_[kind].push_back(*new ReplayBlock{
          {}, std::make_unique_for_overwrite<std::byte[]>(kBlockSizes[kind]), kBlockSizes[kind]});
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }
  ReplayBlock& block = spare_[kind].back();
  block.hook.unlink();
  in_use_ += block.capacity;
  return &block;
}

void ReplayPool::give_back(ReplayBlock& block) noexcept {
  in_use_ -= block.capacity;
  move_to(spare_[kind_for(block.capacity)], block);
}

void ReplayPool::trim() noexcept {
  for (List<ReplayBlock>& spare : spare_)
    spare.clear_and_dispose(std::default_delete<ReplayBlock>());
}

void Replay::give_back(ReplayPool& pool, ReplayBlock& block) noexcept {
  if (&block == &blocks_.back()) room_ = 0;
  bytes_ -= block.capacity;
  pool.give_back(block);
}

// The limits are checked only here, so the limit on packets allows for a whole block of empty ones.
bool Replay::grow(ReplayPool& pool, size_t size) noexcept {
  if (!empty() && (bytes_ >= kMostBytes || pool.in_use() >= ReplayPool::kMostBytes ||
                   sent_ - acknowledged_ + kBlockSizes[2] / room_for(0) > kMostPackets))
    return false;
  // A last block with no packet in it would otherwise stay in the list, before the new block.
  if (!blocks_.empty() && blocks_.back().start == sent_) give_back(pool, blocks_.back());
  ReplayBlock* block = pool.take(
      std::max<size_t>(room_for(size), sent_ - acknowledged_ < kFewPackets ? 0 : kBlockSizes[1]));
  if (block == nullptr) return false;
  block->start = sent_;
  blocks_.push_back(*block);
  next_ = block->bytes.get();
  room_ = block->capacity;
  bytes_ += block->capacity;
  return true;
}

void Replay::acknowledge(ReplayPool& pool, uint64_t count) noexcept {
  acknowledged_ = count;
  while (!blocks_.empty() && last_of(blocks_.begin()) <= count) {
    ReplayBlock& block = blocks_.front();
    // Keep the last block: in a ping-pong, each answer frees the block that the next packet needs.
    if (&block == &blocks_.back() && pool.in_use() < ReplayPool::kMostBytes / 4) {
      block.start = sent_;
      next_ = block.bytes.get();
      room_ = block.capacity;
      return;
    }
    give_back(pool, block);
  }
}

void Replay::trim(ReplayPool& pool) noexcept {
  while (empty() && !blocks_.empty()) give_back(pool, blocks_.front());
}

void Replay::reset(ReplayPool& pool) noexcept {
  sent_ = acknowledged_ = 0;
  trim(pool);
}

}  // namespace keel::association

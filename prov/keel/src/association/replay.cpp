#include "association/replay.h"

namespace keel::association {
namespace {

// The first holds an inject, and the second any packet.
constexpr uint32_t kBlockSizes[] = {8 << 10, kLargestPacketLimit + 64};

}  // namespace

ReplayBlock* ReplayPool::take(size_t room) noexcept {
  const size_t kind = room > kBlockSizes[0] ? 1 : 0;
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
  block.last = block.count = block.used = 0;
  move_to(spare_[block.capacity == kBlockSizes[0] ? 0 : 1], block);
}

void ReplayPool::trim() noexcept {
  for (List<ReplayBlock>& spare : spare_)
    spare.clear_and_dispose(std::default_delete<ReplayBlock>());
}

bool Replay::grow(ReplayPool& pool, size_t size) noexcept {
  if (!empty() && (bytes_ >= kMostBytes || pool.in_use() >= ReplayPool::kMostBytes)) return false;
  // Room that was made and not used would otherwise stay behind the new block.
  if (!blocks_.empty() && blocks_.back().count == 0) {
    bytes_ -= blocks_.back().capacity;
    pool.give_back(blocks_.back());
  }
  ReplayBlock* block = pool.take(room_for(size));
  if (block == nullptr) return false;
  block->last = sent_;
  blocks_.push_back(*block);
  bytes_ += block->capacity;
  return true;
}

std::byte* Replay::append(const PacketHeader& header, size_t size) noexcept {
  ReplayBlock& block = blocks_.back();
  std::byte* place = &block.bytes[block.used];
  const Record record{header, size};
  std::memcpy(place, &record, sizeof record);
  block.used += static_cast<uint32_t>(room_for(size));
  block.last = ++sent_;
  ++block.count;
  return place + sizeof record;
}

void Replay::acknowledge(ReplayPool& pool, uint64_t count) noexcept {
  acknowledged_ = count;
  while (!blocks_.empty() && blocks_.front().last <= count) {
    bytes_ -= blocks_.front().capacity;
    pool.give_back(blocks_.front());
  }
}

void Replay::reset(ReplayPool& pool) noexcept {
  acknowledge(pool, sent_);
  sent_ = acknowledged_ = 0;
}

}  // namespace keel::association

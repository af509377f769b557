// The regions that an application has opened to RMA, by key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace keel::memory {

// Its key is never a verbs key: the owner checks every access, so no cached registration can
// widen a region or outlive it.
struct Region {
  uint64_t key = 0;
  uintptr_t start = 0;
  size_t size = 0;
  // The address by which peers name the first byte.
  uint64_t remote_start = 0;
  // FI_REMOTE_READ and FI_REMOTE_WRITE.
  uint64_t access = 0;
  // For the layer above: what counts remote writes to the region.
  void* write_counter = nullptr;
};

enum class Verdict : uint8_t { allowed, unknown_key, out_of_range, not_permitted };

class RegionTable {
 public:
  struct Lookup {
    Verdict verdict;
    Region* region;
    std::byte* data;
  };

  // False if the key is taken.
  bool add(Region& region) { return regions_.try_emplace(region.key, &region).second; }

  void remove(const Region& region) {
    regions_.erase(region.key);
    last_ = nullptr;
  }

  Lookup find(uint64_t key, uint64_t address, uint64_t size, uint64_t access) {
    if (last_ == nullptr || last_->key != key) {
      const auto found = regions_.find(key);
      if (found == regions_.end()) return {Verdict::unknown_key, nullptr, nullptr};
      last_ = found->second;
    }
    if ((last_->access & access) != access) return {Verdict::not_permitted, nullptr, nullptr};
    const uint64_t offset = address - last_->remote_start;
    if (address < last_->remote_start || offset > last_->size || size > last_->size - offset)
      return {Verdict::out_of_range, nullptr, nullptr};
    return {Verdict::allowed, last_, reinterpret_cast<std::byte*>(last_->start + offset)};
  }

 private:
  std::unordered_map<uint64_t, Region*> regions_;
  Region* last_ = nullptr;
};

}  // namespace keel::memory

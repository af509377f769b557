// Numbers that stand for objects in packets.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/assert.h"

namespace keel {

// An id is a slot and that slot's use count, so a late or forged id finds nothing.
template <class T, class Id>
class IdTable {
 public:
  // Makes sure that the next `add` has a slot. Only this call allocates.
  void reserve() {
    if (first_free_ == slots_.size()) slots_.push_back({nullptr, 0, first_free_ + 1});
  }

  Id add(T& object) noexcept {
    KEEL_ASSERT(first_free_ < slots_.size());
    Slot& slot = slots_[first_free_];
    slot.object = &object;
    return Id{uint64_t{++slot.uses} << 32 | std::exchange(first_free_, slot.next_free)};
  }

  T* find(Id id) const {
    const auto number = static_cast<uint64_t>(id);
    const auto index = static_cast<uint32_t>(number);
    const bool is_current = index < slots_.size() && slots_[index].uses == number >> 32;
    return is_current ? slots_[index].object : nullptr;
  }

  void remove(Id id) noexcept {
    KEEL_ASSERT(find(id) != nullptr);
    const auto index = static_cast<uint32_t>(id);
    slots_[index].object = nullptr;
    slots_[index].next_free = std::exchange(first_free_, index);
  }

 private:
  struct Slot {
    T* object;
    uint32_t uses;
    uint32_t next_free;
  };

  std::vector<Slot> slots_;
  // Head of the free list, which ends at the index `slots_.size()`.
  uint32_t first_free_ = 0;
};

}  // namespace keel

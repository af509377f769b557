// Numbers that stand for objects in packets.
#pragma once

#include <cstdint>
#include <vector>

namespace keel {

// An id is a slot and that slot's use count, so a late or forged id finds nothing.
template <class T>
class IdTable {
 public:
  uint64_t add(T& object) {
    if (free_.empty()) {
      free_.push_back(static_cast<uint32_t>(slots_.size()));
      slots_.emplace_back();
    }
    const uint32_t index = free_.back();
    free_.pop_back();
    Slot& slot = slots_[index];
    slot.object = &object;
    // No id is 0.
    if (++slot.uses == 0) slot.uses = 1;
    return uint64_t{slot.uses} << 32 | index;
  }

  T* find(uint64_t id) const {
    const auto index = static_cast<uint32_t>(id);
    return index < slots_.size() && slots_[index].uses == id >> 32 ? slots_[index].object : nullptr;
  }

  void remove(uint64_t id) {
    const auto index = static_cast<uint32_t>(id);
    slots_[index].object = nullptr;
    free_.push_back(index);
  }

 private:
  struct Slot {
    T* object = nullptr;
    uint32_t uses = 0;
  };

  std::vector<Slot> slots_;
  std::vector<uint32_t> free_;
};

}  // namespace keel

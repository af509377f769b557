// Recycles objects of one type, so that steady traffic never allocates.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

namespace keel {

// The owner destroys every object before the pool.
template <class T>
class Pool {
 public:
  // Members without an initialiser are left unset.
  T& make() {
    if (free_ == nullptr) grow();
    Cell* cell = free_;
    free_ = cell->next;
    return *new (cell->storage) T;
  }

  void destroy(T& object) {
    object.~T();
    auto* cell = reinterpret_cast<Cell*>(&object);
    cell->next = free_;
    free_ = cell;
  }

 private:
  union Cell {
    Cell* next;
    alignas(T) std::byte storage[sizeof(T)];
  };
  static constexpr size_t kCellsPerSlab = 64;

  [[gnu::noinline]] void grow() {
    Cell* slab = slabs_.emplace_back(std::make_unique<Cell[]>(kCellsPerSlab)).get();
    for (size_t i = kCellsPerSlab; i-- > 0;) {
      slab[i].next = free_;
      free_ = &slab[i];
    }
  }

  Cell* free_ = nullptr;
  std::vector<std::unique_ptr<Cell[]>> slabs_;
};

}  // namespace keel

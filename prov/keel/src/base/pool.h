// Recycles objects of one type, so that steady traffic never allocates, and returns the memory of
// a burst to the system.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "base/assert.h"
#include "base/handles.h"
#include "base/list.h"

namespace keel {

// Cells of one size, cut from slabs. Slabs are mapped, because a heap gives back only its top.
class CellPool {
 public:
  explicit CellPool(size_t cell_size) : cell_size_(cell_size) {}
  CellPool(const CellPool&) = delete;
  CellPool& operator=(const CellPool&) = delete;
  ~CellPool();

  bool has_spare() const { return free_ != nullptr; }
  // Throws std::bad_alloc.
  void* take() {
    if (free_ == nullptr) [[unlikely]]
      refill();
    show(free_);
    return std::exchange(free_, free_->next);
  }

  void give_back(void* memory) noexcept {
    auto* cell = static_cast<Cell*>(memory);
    Slab& slab = *slab_of(cell);
    if (&slab == current_) [[likely]] {
      cell->next = std::exchange(free_, cell);
      return hide(cell);
    }
    const bool was_full = slab.free == nullptr;
    cell->next = std::exchange(slab.free, cell);
    hide(cell);
    if (--slab.taken == 0 || was_full) [[unlikely]]
      refile(slab);
  }

 private:
  static constexpr size_t kSlabBytes = 64 << 10;

  struct Cell {
    Cell* next;
  };
  // The header at the start of each slab. The current slab's free cells are in the pool's `free_`,
  // and still count as `taken`.
  struct alignas(64) Slab {
    Mapping memory;
    ListHook hook;
    Cell* free = nullptr;
    // Cells that have been cut from the slab so far.
    size_t cut = 0;
    // Cut cells that are not in `free`.
    size_t taken = 0;
  };

  static Slab* slab_of(Cell* cell) {
    return reinterpret_cast<Slab*>(reinterpret_cast<uintptr_t>(cell) & ~(kSlabBytes - 1));
  }
  size_t capacity() const { return (kSlabBytes - sizeof(Slab)) / cell_size_; }
  // AddressSanitizer knows only the heap. These tell it which cells are in use, and count them.
#ifdef KEEL_DEBUG
  void show(Cell* cell) noexcept;
  void hide(Cell* cell) noexcept;
#else
  static void show(Cell* /*cell*/) noexcept {}
  static void hide(Cell* /*cell*/) noexcept {}
#endif
  void refill();
  Slab& next_slab();
  // For a slab that is no longer full, or no longer used.
  void refile(Slab& slab) noexcept;
  static void unmap(Slab& slab) noexcept;

  Cell* free_ = nullptr;
  Slab* current_ = nullptr;
  const size_t cell_size_;
  // A full slab is in neither list.
  List<Slab> partly_used_;
  List<Slab> unused_;
  size_t unused_count_ = 0;
  // Counted only in a debug build.
  size_t cells_in_use_ = 0;
};

// The simulation allocates each object alone, so that it can make each allocation fail.
#ifdef KEEL_SIMULATION
constexpr bool kPoolsUseHeap = true;
#else
constexpr bool kPoolsUseHeap = false;
#endif

// The owner destroys every object before the pool.
template <class T>
class Pool {
 public:
  // Whether `make` will need no allocation.
  bool has_spare() const { return kPoolsUseHeap ? spare_ != nullptr : cells_.has_spare(); }
  // Members without an initialiser are left unset. Throws std::bad_alloc.
  T& make() {
    if (!kPoolsUseHeap) return *new (cells_.take()) T;
    return *new (spare_ ? spare_.release() : new Room) T;
  }

  void destroy(T& object) noexcept {
    object.~T();
    if (!kPoolsUseHeap) return cells_.give_back(&object);
    delete reinterpret_cast<Room*>(&object);
    try {
      // So that the paths which need a spare are tested too.
      if (!spare_) spare_ = std::make_unique_for_overwrite<Room>();
    } catch (const std::bad_alloc&) {
      return;
    }
  }

 private:
  static_assert(sizeof(T) % sizeof(void*) == 0 && sizeof(T) <= 1024);

  struct Room {
    alignas(T) std::byte bytes[sizeof(T)];
  };

  CellPool cells_{sizeof(T)};
  std::unique_ptr<Room> spare_;
};

}  // namespace keel

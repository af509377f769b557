// A caller's buffer, in up to four pieces.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace keel {

template <size_t Width>
void copy_ends(std::byte* to, const std::byte* from, size_t size) {
  std::memcpy(to, from, Width);
  std::memcpy(to + size - Width, from + size - Width, Width);
}

// For a few words, the call to memcpy costs more than the copy.
inline void copy_bytes(std::byte* to, const std::byte* from, size_t size) {
  if (size >= 8 && size <= 16) [[likely]] {
    copy_ends<8>(to, from, size);
  } else if (size > 32) {
    std::memcpy(to, from, size);
  } else if (size > 16) {
    copy_ends<16>(to, from, size);
  } else if (size >= 4) {
    copy_ends<4>(to, from, size);
  } else if (size != 0) {
    to[size / 2] = from[size / 2];
    copy_ends<1>(to, from, size);
  }
}

class IoList {
 public:
  static constexpr size_t kCapacity = 4;

  IoList() { parts_[0] = {}; }
  IoList(const void* data, size_t size) : count_(1), size_(size) {
    parts_[0] = {const_cast<void*>(data), size};
  }
  // Copies only the pieces in use.
  IoList(const IoList& other) { *this = other; }
  IoList& operator=(const IoList& other) {  // NOLINT(bugprone-unhandled-self-assignment): harmless
    count_ = other.count_;
    size_ = other.size_;
    parts_[0] = other.parts_[0];
    if (count_ > 1) [[unlikely]]
      std::copy(other.parts_ + 1, other.parts_ + count_, parts_ + 1);
    return *this;
  }
  ~IoList() = default;

  void append(const void* data, size_t size) {
    if (size == 0) return;
    parts_[count_++] = {const_cast<void*>(data), size};
    size_ += size;
  }

  size_t size() const { return size_; }
  bool contiguous() const { return count_ == 1; }
  std::byte* front() const { return static_cast<std::byte*>(parts_[0].iov_base); }

  // Both take `length` bytes starting at `offset`, which must lie within the list.
  void copy_out(size_t offset, std::byte* to, size_t length) const {
    if (contiguous()) [[likely]]
      return copy_bytes(to, front() + offset, length);
    visit(offset, length,
          [to](std::byte* piece, size_t done, size_t size) { copy_bytes(to + done, piece, size); });
  }
  void copy_in(size_t offset, const std::byte* from, size_t length) const {
    if (contiguous()) [[likely]]
      return copy_bytes(front() + offset, from, length);
    visit(offset, length, [from](std::byte* piece, size_t done, size_t size) {
      copy_bytes(piece, from + done, size);
    });
  }

  // Calls `visitor(piece, bytes before it, its size)` for each piece of the span.
  template <class Visitor>
  void visit(size_t offset, size_t length, Visitor visitor) const {
    if (length == 0) return;
    if (count_ == 1) [[likely]]
      return visitor(front() + offset, 0, length);
    visit_pieces(offset, length, visitor);
  }

 private:
  template <class Visitor>
  [[gnu::noinline]] void visit_pieces(size_t offset, size_t length, Visitor visitor) const {
    for (size_t i = 0, done = 0; i < count_ && done < length; ++i) {
      const size_t skipped = std::min(offset, parts_[i].iov_len);
      const size_t size = std::min(parts_[i].iov_len - skipped, length - done);
      visitor(static_cast<std::byte*>(parts_[i].iov_base) + skipped, done, size);
      offset -= skipped;
      done += size;
    }
  }

  size_t count_ = 0;
  size_t size_ = 0;
  iovec parts_[kCapacity];
};

}  // namespace keel

// Owners of descriptors and mappings.
#pragma once

#include <cstddef>
#include <utility>

namespace keel {

// Forked children do not keep the descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd);
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() { reset(); }

  void reset();
  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Readable and writable memory that forked children do not keep.
class Mapping {
 public:
  Mapping() = default;
  static Mapping anonymous(size_t size);
  // The size is a power of two, and the start a multiple of it.
  static Mapping aligned(size_t size);
  static Mapping shared(int fd, size_t size);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  Mapping(int fd, size_t size, int flags);

  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace keel

// What every fi_* object has in common, and the boundary that no exception crosses.
#pragma once

#include <rdma/fabric.h>

#include <atomic>
#include <type_traits>

#include "base/error.h"
#include "base/fork.h"

namespace keel::ofi {

// Logs the exception being handled and returns its negative FI_E* code.
[[gnu::cold]] int current_failure() noexcept;

template <class Body>
auto guarded(Body body) noexcept -> decltype(body()) {
  try {
    return body();
  } catch (...) {
    return current_failure();
  }
}

[[noreturn, gnu::cold]] void refuse(int code, const char* complaint);

inline void require(bool condition, int code, const char* complaint) {
  if (!condition) refuse(code, complaint);
}

// `Fid` is the libfabric structure that the application holds.
template <class Self, class Fid, size_t Class>
class Object : public Fid {
 public:
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  static Self& of(Fid* handle) { return static_cast<Self&>(*handle); }
  static Self& of(struct fid* handle) { return of(reinterpret_cast<Fid*>(handle)); }
  // Null if the handle is not one of ours, or of another class.
  static Self* cast(struct fid* handle) {
    return handle != nullptr && handle->ops == &operations_ ? &of(handle) : nullptr;
  }

  // Counts the Use objects that refer to this one. It cannot be closed while there are any.
  std::atomic<unsigned> dependents{0};

 protected:
  explicit Object(void* context) : Fid{} { this->fid = {Class, context, &operations_}; }
  ~Object() = default;

  // Defaults. `Self` hides each with its own if it supports the call.
  static int bind(struct fid* /*other*/, uint64_t /*flags*/) { return -FI_ENOSYS; }
  static int control(int /*command*/, void* /*argument*/) { return -FI_ENOSYS; }
  static void* extension(const char* /*name*/) { return nullptr; }

 private:
  static int close(struct fid* handle) {
    return guarded([&] {
      Object& object = of(handle);
      // What a forked child inherits belongs to its parent.
      if (object.generation_ != fork_generation()) return 0;
      require(object.dependents == 0, FI_EBUSY,
              "fi_close: objects that use this one are still open");
      delete &of(handle);
      return 0;
    });
  }

  static inline fi_ops operations_ = {
      .size = sizeof(fi_ops),
      .close = close,
      .bind = [](struct fid* handle, struct fid* other,
                 uint64_t flags) { return guarded([&] { return of(handle).bind(other, flags); }); },
      .control =
          [](struct fid* handle, int command, void* argument) {
            return guarded([&] { return of(handle).control(command, argument); });
          },
      .ops_open =
          [](struct fid* /*handle*/, const char* name, uint64_t /*flags*/, void** table,
             void* /*context*/) {
            if (name == nullptr || table == nullptr) return -FI_EINVAL;
            *table = Self::extension(name);
            return *table != nullptr ? 0 : -FI_ENOSYS;
          },
      .tostr = nullptr,
      .ops_set = nullptr,
  };

  const unsigned generation_ = fork_generation();
};

// Keeps an object open.
template <class T>
class Use {
 public:
  explicit Use(T& object) : object_(&object) { ++object.dependents; }
  Use(Use&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Use& operator=(Use&&) = delete;
  ~Use() {
    if (object_ != nullptr) --object_->dependents;
  }

  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  T* object_;
};

// The body of every call that opens an object.
template <class T, class Fid, class... Arguments>
int open_object(Fid** handle, Arguments&&... arguments) noexcept {
  return guarded([&] {
    require(handle != nullptr, FI_EINVAL, "the pointer for the new object is null");
    *handle = new T(std::forward<Arguments>(arguments)...);
    return 0;
  });
}

template <class T>
T& required(T* pointer, const char* complaint) {
  require(pointer != nullptr, FI_EINVAL, complaint);
  return *pointer;
}

// Reads an enum as an int, since newer headers add values that the enum in ours may not hold.
template <class Enum>
int enum_value(const Enum& field) {
  int value = 0;
  static_assert(sizeof field == sizeof value);
  __builtin_memcpy(&value, &field, sizeof value);
  return value;
}

}  // namespace keel::ofi

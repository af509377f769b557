// Failures that name their cause.
#pragma once

#include <rdma/fi_errno.h>

#include <cerrno>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace keel {

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));

// Thrown while setting things up, and passed by value on the data path. Making or copying one never
// throws, so it can report a lack of memory. Without memory for the text, `what` returns
// fi_strerror of the code.
class Error : public std::exception {
 public:
  Error() = default;
  explicit Error(int code) noexcept : code_(code) {}
  Error(int code, std::string_view text) noexcept;
  static Error formatted(int code, const char* pattern, ...) noexcept
      __attribute__((format(printf, 2, 3)));

  // A positive FI_E* value, or 0 for no error.
  int code() const { return code_; }
  std::string text() const { return what(); }
  const char* what() const noexcept override;
  explicit operator bool() const { return code_ != 0; }

 private:
  int code_ = 0;
  std::shared_ptr<const std::string> text_;
};

// The exception that is being handled, as an Error.
Error current_error() noexcept;

std::string errno_text(int code);
Error system_error(const char* action, int code = errno) noexcept;

// Returns the result of a call that sets errno, or throws when it is negative.
template <class Result>
Result checked(Result result, const char* action) {
  if (result < 0) throw system_error(action);
  return result;
}

// Fills a slot of an operation table. Most of libfabric's inline calls do not check for null.
template <class Result, class... Arguments>
Result unsupported(Arguments...) {
  return -FI_ENOSYS;
}

}  // namespace keel

// Failures that name their cause.
#pragma once

#include <rdma/fi_errno.h>

#include <cerrno>
#include <exception>
#include <string>
#include <utility>

namespace keel {

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));

// Thrown while setting things up, and passed by value on the data path.
class Error : public std::exception {
 public:
  Error() = default;
  Error(int code, std::string text) : code_(code), text_(std::move(text)) {}

  // A positive FI_E* value, or 0 for no error.
  int code() const { return code_; }
  const std::string& text() const { return text_; }
  const char* what() const noexcept override { return text_.c_str(); }
  explicit operator bool() const { return code_ != 0; }

 private:
  int code_ = 0;
  std::string text_;
};

std::string errno_text(int code);
Error system_error(const char* action, int code = errno);

// Returns the result of a call that sets errno, or throws when it is negative.
template <class Result>
Result checked(Result result, const char* action) {
  if (result < 0) throw system_error(action);
  return result;
}

}  // namespace keel

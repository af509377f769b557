#include "base/error.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/assert.h"

namespace keel {
namespace {

using Printed = std::unique_ptr<char, void (*)(void*)>;

// Null without memory.
__attribute__((format(printf, 1, 0))) Printed print(const char* pattern, va_list arguments) {
  char* text = nullptr;
  return {vasprintf(&text, pattern, arguments) < 0 ? nullptr : text, std::free};
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  const Printed text = print(pattern, arguments);
  va_end(arguments);
  if (!text) throw std::bad_alloc();
  return text.get();
}

Error::Error(int code, std::string_view text) noexcept : code_(code) {
  try {
    text_ = std::make_shared<const std::string>(text);
  } catch (const std::bad_alloc&) {
    // The code alone must do.
  }
}

Error Error::formatted(int code, const char* pattern, ...) noexcept {
  va_list arguments;
  va_start(arguments, pattern);
  const Printed text = print(pattern, arguments);
  va_end(arguments);
  return text ? Error(code, text.get()) : Error(code);
}

const char* Error::what() const noexcept {
  return text_ ? text_->c_str() : code_ != 0 ? fi_strerror(code_) : "";
}

Error current_error() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(FI_ENOMEM);
  } catch (...) {
    return Error(FI_EOTHER);
  }
}

std::string errno_text(int code) {
  char text[128];
  return strerror_r(code, text, sizeof text);
}

Error system_error(const char* action, int code) noexcept {
  char text[128];
  return Error::formatted(code != 0 ? code : FI_EIO, "cannot %s: %s", action,
                          strerror_r(code, text, sizeof text));
}

void assertion_failed(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "keel: %s:%d: assertion failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace keel

#include "base/error.h"

#include <cstdarg>
#include <cstdio>
#include <cstring>

namespace keel {

std::string format(const char* pattern, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, pattern);
  std::vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

std::string errno_text(int code) {
  char text[128];
  return strerror_r(code, text, sizeof text);
}

Error system_error(const char* action, int code) {
  return {code != 0 ? code : FI_EIO, format("cannot %s: %s", action, errno_text(code).c_str())};
}

}  // namespace keel

#include "base/hash.h"

#include <sys/random.h>

#include "base/error.h"

namespace keel {

uint64_t hash_bytes(const void* data, size_t size, uint64_t seed) {
  uint64_t state = mix(seed + size);
  for (size_t i = 0; i < size; ++i) state = mix(state + static_cast<const uint8_t*>(data)[i] + 1);
  return state;
}

uint64_t random_id() {
  uint64_t id = 0;
  while (id == 0)
    if (getrandom(&id, sizeof id, 0) < 0 && errno != EINTR)
      throw system_error("get random numbers");
  return id;
}

}  // namespace keel

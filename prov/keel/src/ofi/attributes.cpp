#include "ofi/attributes.h"

#include "ofi/object.h"

namespace keel::ofi {

AuthKey auth_key_of(const uint8_t* key, size_t size) {
  require(size <= kLargestAuthKey, FI_EINVAL,
          "an auth_key has at most 256 bytes, and FI_AV_AUTH_KEY is not supported");
  return AuthKey::of(key, size);
}

}  // namespace keel::ofi

#include "base/hash.h"

#include <sodium.h>
#include <sys/random.h>

#include "base/error.h"

namespace keel {

uint64_t hash_bytes(const void* data, size_t size) {
  constexpr uint8_t kKey[crypto_shorthash_KEYBYTES] = {};
  uint64_t hash = 0;
  crypto_shorthash(reinterpret_cast<uint8_t*>(&hash), static_cast<const uint8_t*>(data), size,
                   kKey);
  return hash;
}

Digest digest_of(std::span<const std::byte> data, std::span<const std::byte> key) {
  [[maybe_unused]] static const int is_initialised = sodium_init();
  Digest digest;
  crypto_generichash(digest.data(), digest.size(), reinterpret_cast<const uint8_t*>(data.data()),
                     data.size(), reinterpret_cast<const uint8_t*>(key.data()), key.size());
  return digest;
}

bool is_same_digest(const Digest& one, const Digest& other) {
  return crypto_verify_16(one.data(), other.data()) == 0;
}

// Up to 256 bytes come whole or not at all. libsodium's own source would abort on a failure.
void fill_randomly(std::span<uint8_t> bytes) {
  while (getrandom(bytes.data(), bytes.size(), 0) < 0)
    if (errno != EINTR) throw system_error("get random numbers");
}

uint64_t random_id() {
  uint64_t id = 0;
  while (id == 0) fill_randomly({reinterpret_cast<uint8_t*>(&id), sizeof id});
  return id;
}

}  // namespace keel

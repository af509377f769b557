#include "base/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <charconv>
#include <cinttypes>
#include <cstring>
#include <numeric>

#include "base/files.h"
#include "base/hash.h"

namespace keel {
namespace {

constexpr size_t kV4Offset = 12;
constexpr std::string_view kScheme = "fi_keel://";

struct [[gnu::packed]] Encoded {
  uint8_t magic;
  // Makes all the bytes sum to 0.
  uint8_t checksum;
  uint8_t version;
  uint8_t flags;
  uint16_t port;
  uint64_t id : 48;
  uint32_t node;
  uint8_t ip[16];
};
static_assert(sizeof(Encoded) == sizeof(Address::Bytes));

uint8_t sum_of(const Address::Bytes& bytes) {
  return static_cast<uint8_t>(std::accumulate(bytes.begin(), bytes.end(), 0U));
}

// Only 48 bits travel. The rest come from the node, to keep the ids of a large job apart.
uint64_t whole_id(uint64_t random_part, uint64_t node) {
  return random_part == 0 ? 0 : (random_part << 16 >> 16) | node << 48;
}

// Consumes a number and the separator after it, if one is given.
template <class Number>
bool take_number(std::string_view& text, Number& number, int base, char separator) {
  const auto [rest, failure] = std::from_chars(text.begin(), text.end(), number, base);
  text.remove_prefix(static_cast<size_t>(rest - text.begin()));
  if (failure != std::errc()) return false;
  if (separator == 0) return text.empty();
  if (!text.starts_with(separator)) return false;
  text.remove_prefix(1);
  return true;
}

}  // namespace

Ip Ip::of(const sockaddr& socket_address) {
  Ip ip;
  if (socket_address.sa_family == AF_INET6) {
    std::memcpy(ip.bytes.data(), &reinterpret_cast<const sockaddr_in6&>(socket_address).sin6_addr,
                ip.bytes.size());
  } else if (socket_address.sa_family == AF_INET) {
    ip.bytes[10] = ip.bytes[11] = 0xff;
    std::memcpy(&ip.bytes[kV4Offset],
                &reinterpret_cast<const sockaddr_in&>(socket_address).sin_addr, sizeof(in_addr));
  }
  return ip;
}

Ip Ip::resolve(const char* host, bool numeric_only) {
  addrinfo wanted{};
  wanted.ai_flags = numeric_only ? AI_NUMERICHOST : 0;
  addrinfo* found = nullptr;
  if (const int failure = getaddrinfo(host, nullptr, &wanted, &found); failure != 0)
    throw Error(FI_EADDRNOTAVAIL,
                format("cannot resolve node \"%.200s\": %s", host, gai_strerror(failure)));
  Ip ip = of(*found->ai_addr);
  // Devices are chosen by their IPv4 address first, so names must agree.
  for (const addrinfo* other = found; other != nullptr && !ip.is_v4(); other = other->ai_next)
    if (other->ai_family == AF_INET) ip = of(*other->ai_addr);
  freeaddrinfo(found);
  return ip;
}

sockaddr_storage Ip::with_port(uint16_t port) const {
  sockaddr_storage storage{};
  if (is_v4() || is_unspecified()) {
    sockaddr_in v4{AF_INET, htons(port), {}, {}};
    std::memcpy(&v4.sin_addr, &bytes[kV4Offset], sizeof v4.sin_addr);
    std::memcpy(&storage, &v4, sizeof v4);
  } else {
    sockaddr_in6 v6{AF_INET6, htons(port), 0, {}, 0};
    std::memcpy(&v6.sin6_addr, bytes.data(), bytes.size());
    std::memcpy(&storage, &v6, sizeof v6);
  }
  return storage;
}

bool Ip::is_v4() const {
  constexpr uint8_t kPrefix[kV4Offset] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::memcmp(bytes.data(), kPrefix, kV4Offset) == 0;
}

bool Ip::is_unspecified() const {
  for (size_t i = is_v4() ? kV4Offset : 0; i < bytes.size(); ++i)
    if (bytes[i] != 0) return false;
  return true;
}

bool Ip::is_relative() const {
  return is_unspecified() || (is_v4() && bytes[kV4Offset] == IN_LOOPBACKNET) ||
         std::memcmp(bytes.data(), &in6addr_loopback, bytes.size()) == 0;
}

bool Ip::is_local() const {
  if (is_relative()) return true;
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return false;
  bool local = false;
  for (const ifaddrs* each = interfaces; each != nullptr && !local; each = each->ifa_next)
    local = each->ifa_addr != nullptr && of(*each->ifa_addr) == *this;
  freeifaddrs(interfaces);
  return local;
}

std::string Ip::text() const {
  char text[INET6_ADDRSTRLEN];
  return is_v4() ? inet_ntop(AF_INET, &bytes[kV4Offset], text, sizeof text)
                 : inet_ntop(AF_INET6, bytes.data(), text, sizeof text);
}

uint16_t resolve_port(const char* service) {
  std::string_view text = service;
  uint16_t port = 0;
  if (take_number(text, port, 10, 0)) return port;
  servent entry{};
  servent* found = nullptr;
  char scratch[1024];
  getservbyname_r(service, nullptr, &entry, scratch, sizeof scratch, &found);
  if (found == nullptr)
    throw Error(
        FI_EADDRNOTAVAIL,
        format("service \"%.200s\" is neither a known name nor a number up to 65535", service));
  return ntohs(static_cast<uint16_t>(found->s_port));
}

uint32_t this_node() {
  static const uint32_t node = [] {
    std::string identity = read_small_file("/proc/sys/kernel/random/boot_id");
    if (identity.empty()) {
      char host[256] = {};
      gethostname(host, sizeof host - 1);
      identity = host;
    }
    return static_cast<uint32_t>(hash_bytes(identity.data(), identity.size())) | 1;
  }();
  return node;
}

Address Address::of_service(const Ip& ip, uint16_t port) {
  Address address;
  address.flags = kShm | kVerbs | kNamed;
  address.port = port;
  address.node = ip.is_local() ? this_node() : 0;
  address.ip = ip;
  return address;
}

Address Address::of_new_endpoint() {
  Address address;
  address.node = this_node();
  address.id = whole_id(random_id() | 1, address.node);
  return address;
}

Address::Bytes Address::to_bytes() const {
  Encoded encoded{static_cast<uint8_t>(kMagic), 0, version, flags, port, id << 16 >> 16,
                  static_cast<uint32_t>(node),  {}};
  std::memcpy(encoded.ip, ip.bytes.data(), sizeof encoded.ip);
  Bytes bytes;
  std::memcpy(bytes.data(), &encoded, sizeof encoded);
  bytes[offsetof(Encoded, checksum)] = static_cast<uint8_t>(-sum_of(bytes));
  return bytes;
}

Address Address::from_bytes(const void* data) {
  Bytes bytes;
  Encoded encoded;
  std::memcpy(bytes.data(), data, bytes.size());
  std::memcpy(&encoded, data, sizeof encoded);
  if (encoded.magic != static_cast<uint8_t>(kMagic))
    throw Error(FI_EINVAL, "the address is not a keel address");
  if (encoded.version != kProtocolVersion) throw version_mismatch("the address", encoded.version);
  if (sum_of(bytes) != 0) throw Error(FI_EINVAL, "the address is damaged: wrong checksum");
  Address address{kMagic,
                  encoded.version,
                  encoded.flags,
                  encoded.port,
                  0,
                  whole_id(encoded.id, encoded.node),
                  encoded.node,
                  {}};
  std::memcpy(address.ip.bytes.data(), encoded.ip, sizeof encoded.ip);
  return address;
}

Address Address::from_text(std::string_view text) {
  const std::string original(text.substr(0, 200));
  Address address;
  bool good = text.starts_with(kScheme);
  if (good) text.remove_prefix(kScheme.size());
  good = good && take_number(text, address.version, 10, '/');
  if (good && address.version != kProtocolVersion)
    throw version_mismatch("the address", address.version);
  good = good && take_number(text, address.flags, 16, '/') &&
         take_number(text, address.node, 16, '/') && take_number(text, address.id, 16, '/') &&
         take_number(text, address.port, 10, '/');
  if (!good) throw Error(FI_EINVAL, format("\"%s\" is not a keel address", original.c_str()));
  address.ip = Ip::resolve(std::string(text).c_str(), true);
  return address;
}

uint64_t Address::service_key() const {
  return node == this_node() ? port : hash_bytes(&ip, sizeof ip) << 16 | port;
}

std::string Address::text() const {
  return format("%s%u/%x/%" PRIx64 "/%" PRIx64 "/%u/%s", kScheme.data(), version, flags, node, id,
                port, ip.text().c_str());
}

Error version_mismatch(const char* what, unsigned version) {
  return {FI_ENOPROTOOPT,
          format("protocol version mismatch: %s has version %u and this keel has version %u", what,
                 version, kProtocolVersion)};
}

AuthKey AuthKey::of(const uint8_t* key, size_t size) {
  if (key == nullptr || size == 0) return {};
  return {{hash_bytes(key, size, 1) | 1, hash_bytes(key, size, uint64_t{1} << 40)}};
}

}  // namespace keel

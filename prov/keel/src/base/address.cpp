#include "base/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sodium.h>
#include <unistd.h>

#include <algorithm>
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

// Flags that say how the fields of an encoded address are used.
enum Form : uint8_t {
  // kOneIpv6 and kFourIpv4 fill `Encoded::place`, and so leave the node out.
  kOneIpv6 = 32,
  kFourIpv4 = 64,
  // `Encoded::secret` holds the id, since the address has no secret.
  kIdForSecret = 128,
  kForms = kOneIpv6 | kFourIpv4 | kIdForSecret,
};

struct Encoded {
  uint8_t magic;
  // Makes all the bytes sum to 0.
  uint8_t checksum;
  uint8_t version;
  uint8_t flags;
  uint16_t port;
  Address::Secret secret;
  // Three IPv4 addresses and the node, unless a Form says otherwise.
  std::array<uint32_t, Address::kMostIps> place;
};
static_assert(sizeof(Encoded) == sizeof(Address::Bytes));

uint8_t sum_of(const Address::Bytes& bytes) {
  return static_cast<uint8_t>(std::accumulate(bytes.begin(), bytes.end(), 0U));
}

uint64_t short_digest_of(const auto& value) {
  uint64_t word = 0;
  std::memcpy(&word, digest_of(object_bytes(value)).data(), sizeof word);
  return word;
}

uint64_t id_of(const Address::Secret& secret) { return Address::id_for(short_digest_of(secret)); }

Ip ip_of(in_addr_t v4) {
  const sockaddr_in socket_address{AF_INET, 0, {v4}, {}};
  return v4 != 0 ? Ip::of(reinterpret_cast<const sockaddr&>(socket_address)) : Ip();
}

in_addr_t v4_of(const Ip& ip) {
  in_addr_t v4 = 0;
  std::memcpy(&v4, &ip.bytes[kV4Offset], sizeof v4);
  return v4;
}

// Consumes the text through the next separator, and returns what came before the separator.
std::string_view take_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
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

Ip Ip::resolve(const char* host, bool numeric_only, int preferred_family) {
  addrinfo wanted{};
  wanted.ai_flags = numeric_only ? AI_NUMERICHOST : 0;
  addrinfo* found = nullptr;
  if (const int failure = getaddrinfo(host, nullptr, &wanted, &found); failure != 0)
    throw Error(FI_EADDRNOTAVAIL,
                format("cannot resolve node \"%.200s\": %s", host, gai_strerror(failure)));
  const addrinfo* best = found;
  while (best != nullptr && best->ai_family != preferred_family) best = best->ai_next;
  const Ip ip = of(*(best != nullptr ? best : found)->ai_addr);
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

bool Ip::is_link_local() const {
  return is_v4() ? bytes[kV4Offset] == 169 && bytes[kV4Offset + 1] == 254
                 : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

std::string Ip::text() const {
  char text[INET6_ADDRSTRLEN];
  return is_v4() ? inet_ntop(AF_INET, &bytes[kV4Offset], text, sizeof text)
                 : inet_ntop(AF_INET6, bytes.data(), text, sizeof text);
}

bool is_in_subnet(const Ip& ip, const Ip& member, const Ip& netmask) {
  for (size_t i = 0; i < ip.bytes.size(); ++i)
    if (((ip.bytes[i] ^ member.bytes[i]) & netmask.bytes[i]) != 0) return false;
  return ip.is_v4() == member.is_v4();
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
  address.flags = kAnyService;
  address.port = port;
  address.node = ip.is_local() ? this_node() : 0;
  address.ip = ip;
  return address;
}

Address Address::of_new_endpoint() {
  Address address;
  address.node = this_node();
  fill_randomly(address.secret);
  address.id = id_of(address.secret);
  return address;
}

uint64_t Address::claim() const { return short_digest_of(secret); }
uint64_t Address::id_for(uint64_t claim) { return short_digest_of(claim) | 1; }

Address::Secret Address::ticket_for(uint64_t peer_id) const {
  Digest key{};
  std::ranges::copy(secret, key.begin());
  const Digest digest = digest_of(object_bytes(peer_id), std::as_bytes(std::span(key)));
  Secret ticket;
  std::copy_n(digest.begin(), ticket.size(), ticket.begin());
  return ticket;
}

bool Address::has_ticket() const { return has_secret() && id_of(secret) != id; }

Address Address::without_secret() const {
  Address address = *this;
  address.secret = {};
  return address;
}

std::vector<Ip> Address::ips() const {
  std::vector<Ip> all{ip};
  for (const in_addr_t v4 : more_ips)
    if (v4 != 0) all.push_back(ip_of(v4));
  return all;
}

void Address::add_ip(const Ip& another) {
  if (ip.is_unspecified()) ip = another;
  if (another == ip || !ip.is_v4() || !another.is_v4()) return;
  const in_addr_t v4 = v4_of(another);
  auto* place =
      std::ranges::find_if(more_ips, [&](in_addr_t each) { return each == v4 || each == 0; });
  if (place != more_ips.end()) *place = v4;
}

Address::Bytes Address::to_bytes() const {
  Encoded encoded{static_cast<uint8_t>(kMagic),
                  0,
                  version,
                  flags,
                  port,
                  secret,
                  {v4_of(ip), more_ips[0], more_ips[1], static_cast<uint32_t>(node)}};
  if (!has_secret()) {
    encoded.flags |= kIdForSecret;
    std::memcpy(encoded.secret.data(), &id, sizeof id);
  }
  if (!ip.is_v4() && !ip.is_unspecified()) {
    encoded.flags |= kOneIpv6;
    std::memcpy(encoded.place.data(), ip.bytes.data(), ip.bytes.size());
  } else if (more_ips.back() != 0) {
    encoded.flags |= kFourIpv4;
    encoded.place.back() = more_ips.back();
  }
  auto bytes = std::bit_cast<Bytes>(encoded);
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
  Address address;
  address.flags = encoded.flags & ~kForms;
  address.port = encoded.port;
  if ((encoded.flags & kIdForSecret) != 0) {
    std::memcpy(&address.id, encoded.secret.data(), sizeof address.id);
  } else {
    address.secret = encoded.secret;
    address.id = id_of(address.secret);
  }
  if ((encoded.flags & (kOneIpv6 | kFourIpv4)) == 0)
    address.node = std::exchange(encoded.place.back(), 0);
  if ((encoded.flags & kOneIpv6) != 0) {
    address.ip = std::bit_cast<Ip>(encoded.place);
  } else {
    for (const in_addr_t v4 : encoded.place) address.add_ip(ip_of(v4));
  }
  // A service on this node is known by its port alone.
  if (address.node == 0 && address.has(kNamed)) address.node = of_service(address.ip, 0).node;
  return address;
}

Address Address::from_text(std::string_view text) {
  std::string_view secret = text;
  text = take_field(secret, '#');
  const std::string original(text.substr(0, 200));
  Address address;
  bool good = text.starts_with(kScheme);
  if (good) text.remove_prefix(kScheme.size());
  good = good && take_number(text, address.version, 10, '/');
  if (good && address.version != kProtocolVersion)
    throw version_mismatch("the address", address.version);
  good = good && take_number(text, address.flags, 16, '/') &&
         take_number(text, address.node, 16, '/') && take_number(text, address.id, 16, '/') &&
         take_number(text, address.port, 10, '/') && (address.flags & kForms) == 0;
  if (!good) throw Error(FI_EINVAL, format("\"%s\" is not a keel address", original.c_str()));
  do {
    address.add_ip(Ip::resolve(std::string(take_field(text, ',')).c_str(), true));
  } while (!text.empty());
  if (!secret.empty() &&
      (sodium_hex2bin(address.secret.data(), address.secret.size(), secret.data(), secret.size(),
                      nullptr, nullptr, nullptr) != 0 ||
       id_of(address.secret) != address.id))
    throw Error(FI_EINVAL, format("the secret of \"%s\" is damaged", original.c_str()));
  return address;
}

uint64_t Address::service_key() const {
  return node == this_node() ? port : hash_bytes(&ip, sizeof ip) << 16 | port;
}

std::string Address::text() const {
  std::string text =
      format("%s%u/%x/%" PRIx64 "/%" PRIx64 "/%u", kScheme.data(), version, flags, node, id, port);
  char separator = '/';
  for (const Ip& each : ips()) text += std::exchange(separator, ',') + each.text();
  return text;
}

std::string Address::text_with_secret() const {
  char digits[2 * sizeof secret + 1];
  return has_secret()
             ? text() + '#' + sodium_bin2hex(digits, sizeof digits, secret.data(), secret.size())
             : text();
}

Error version_mismatch(const char* what, unsigned version) {
  return {FI_ENOPROTOOPT,
          format("protocol version mismatch: %s has version %u and this keel has version %u", what,
                 version, kProtocolVersion)};
}

bool AuthKey::matches(const AuthKey& other) const {
  return is_same_digest(std::bit_cast<Digest>(*this), std::bit_cast<Digest>(other));
}

AuthKey AuthKey::of(const uint8_t* key, size_t size) {
  if (key == nullptr || size == 0) return {};
  auto reduced = std::bit_cast<AuthKey>(digest_of(std::as_bytes(std::span(key, size))));
  reduced.words[0] |= 1;
  return reduced;
}

}  // namespace keel

// Endpoint addresses, as fi_getname gives them and handshakes carry them.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace keel {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

// Covers addresses, handshakes, ring layout and packets.
constexpr uint8_t kProtocolVersion = 5;

// An IPv6 address, or an IPv4 address mapped into one. All zeros means none.
struct Ip {
  std::array<uint8_t, 16> bytes{};

  static Ip of(const sockaddr& socket_address);
  // Resolves a host name or numeric address. Devices are chosen by their IPv4 address first, so by
  // default names are too. Throws.
  static Ip resolve(const char* host, bool numeric_only, int preferred_family = AF_INET);

  sockaddr_storage with_port(uint16_t port) const;
  bool is_v4() const;
  bool is_unspecified() const;
  // Whether the address means "this host" on every host: it is a loopback address, or none.
  bool is_relative() const;
  // Whether the address belongs to this network namespace.
  bool is_local() const;
  // Whether it means nothing beyond one link, as 169.254.0.1 and fe80::1 do.
  bool is_link_local() const;
  std::string text() const;
  bool operator==(const Ip&) const = default;
};

bool is_in_subnet(const Ip& ip, const Ip& member, const Ip& netmask);

// Resolves a service name or number. Throws.
uint16_t resolve_port(const char* service);

// Identifies the running kernel, so containers on one machine agree on it.
uint32_t this_node();

struct Address {
  static constexpr uint16_t kMagic = 0x6c6b;
  static constexpr size_t kMostIps = 4;
  enum Flags : uint8_t {
    kShm = 1,
    kVerbs = 2,
    // The endpoint also answers to `ip` and `port` alone.
    kNamed = 4,
    kKeyed = 8,
    kTcp = 16,
  };
  // A service may have any transport.
  static constexpr uint8_t kAnyService = kShm | kVerbs | kTcp | kNamed;
  using Secret = std::array<uint8_t, 10>;

  uint16_t magic = kMagic;
  uint8_t version = kProtocolVersion;
  uint8_t flags = 0;
  // Verbs and TCP listen at the same number.
  uint16_t port = 0;
  uint16_t reserved = 0;
  // A digest of `claim()`, and so of the secret: a restarted process is a new peer. 0 in an address
  // made from a host and a service.
  uint64_t id = 0;
  // The `this_node()` of the endpoint's host, or 0 if unknown. An address that has an id and no
  // node may still be on this node.
  uint64_t node = 0;
  Ip ip;
  // If `ip` is IPv4, the endpoint's other IPv4 addresses, and then zeros.
  std::array<in_addr_t, kMostIps - 1> more_ips{};
  // Random. A peer that knows the secret was given the address. All zeros where it is left out.
  Secret secret{};
  uint16_t padding = 0;

  static Address of_new_endpoint();
  static Address of_service(const Ip& ip, uint16_t port);
  // Both throw an Error that says what is wrong with the input.
  static Address from_bytes(const void* bytes);
  static Address from_text(std::string_view text);

  bool has(Flags flag) const { return (flags & flag) != 0; }
  bool has_secret() const { return secret != Secret(); }
  // A digest of the secret. Anyone may know an id, so an initiator proves that the id is its own by
  // showing the claim. A claim does not let its holder connect to the initiator.
  uint64_t claim() const;
  static uint64_t id_for(uint64_t claim);
  // What an endpoint gives one peer in place of its secret, so that the peer can connect back.
  Secret ticket_for(uint64_t peer_id) const;
  // Whether `secret` holds such a ticket instead of the endpoint's own secret.
  bool has_ticket() const;
  // The form that handshakes carry.
  Address without_secret() const;
  bool may_be_on(uint64_t other_node) const { return node == other_node || (node == 0 && id != 0); }

  // The best first.
  std::vector<Ip> ips() const;
  // Does nothing if `another` is listed already or does not fit. Only IPv4 addresses form a list.
  void add_ip(const Ip& another);

  // Equal for two addresses that lead to the same service.
  uint64_t service_key() const;
  // The form that fi_getname gives. Some programs have no room for more than 32 bytes.
  using Bytes = std::array<uint8_t, 32>;
  Bytes to_bytes() const;

  // For logs and tools, so it leaves the secret out.
  std::string text() const;
  // For fi_av_straddr.
  std::string text_with_secret() const;
};
static_assert(sizeof(Address) == 64);

Error version_mismatch(const char* what, unsigned version);

// An auth_key, reduced to a size that fits every handshake. All zeros means none.
struct AuthKey {
  uint64_t words[2] = {};

  static AuthKey of(const uint8_t* key, size_t size);
  bool present() const { return (words[0] | words[1]) != 0; }
  bool matches(const AuthKey& other) const;
};

}  // namespace keel

// The packets that an association sends for itself. They are neither counted nor replayed.
// docs/protocol.md describes the exchanges.
#pragma once

#include "association/agreement.h"
#include "transport/link.h"

namespace keel::association {

// In PacketHeader::kind, above the protocols' own.
enum class Control : uint8_t {
  hello = 64,
  acknowledge,
  drain,
  qp_info,
  decline,
  rail_offer,
  rail_keys
};

inline bool is_control(const PacketHeader& header) {
  return header.kind >= static_cast<uint8_t>(Control::hello);
}

inline PacketHeader control_header(Control kind, uint64_t tag = 0, uint8_t flags = 0) {
  return {static_cast<uint8_t>(kind), flags, {}, 0, tag, 0};
}

enum ControlFlags : uint8_t {
  // An `acknowledge` that asks for one in return.
  kWantsCount = 1,
  // A hello or drain from a side that would lose nothing if the association were forgotten.
  kClean = 2,
  // A drain after which both sides forget the association, if both are clean.
  kReleases = 4,
  // A hello from a side whose faster transport takes introductions.
  kIntroduces = 8,
  // A `rail_offer` that asks for one in return.
  kWantsOffer = 16,
  // A hello from a side that has a Transport::expected_silence.
  kExpectsSilence = 32,
  // On a packet of the protocols: `detail` has the low bits of its sender's count of deliveries.
  kCarriesCount = 128,
};

// A `rail_offer` has its sender's IP addresses for rails, and in `tag` its FI_KEEL_MAX_RAILS. A
// `rail_keys` has an array of RailKey, and in `tag` the source's number for the transfer.
struct RailKey {
  uint64_t rail = 0;
  RemoteBuffer buffer;
};

// The first packet on every link, in both directions.
struct Hello {
  // The sender's own number for the association.
  uint64_t id = 0;
  // The receiver's `id`, or 0 if the sender has not heard it yet.
  uint64_t known_id = 0;
  // The packets that the sender has delivered, and those that it has sent, on earlier links.
  uint64_t delivered = 0;
  uint64_t sent = 0;
  // The largest payload that every link which the sender may yet use will take.
  uint32_t packet_limit = 0;
  int32_t pid = 0;
  // Negative if no launcher has given one.
  int32_t rank = -1;
  // As in LinkHistory.
  uint8_t generation = 0;
  uint8_t flags = 0;
  // With this, the receiver can connect back though it was never given the sender's address.
  Address::Secret ticket{};
  // Link::served of the last link on which the sender's device served any RMA.
  RmaPosition served{};
  // As in Transport.
  Ip spare_ip{};
  std::array<char, 64> host{};
  SharedSettings settings{};

  // Nothing if the bytes are malformed. The host's name is made fit to print.
  static std::optional<Hello> parse(std::span<const std::byte> bytes) noexcept;
};
static_assert(sizeof(Hello) == 160);

}  // namespace keel::association

// What an endpoint tells keel-info --job. It has no payload, CQ data, memory address or secret of
// an address. Other endpoints are known by their ids.
#pragma once

#include <string_view>

#include "inspect/question.h"
#include "inspect/tags.h"
#include "inspect/trouble.h"

namespace keel::inspect {

using HostName = std::array<char, 64>;

// Totals since the endpoint opened. RMA counts at its initiator alone.
struct Traffic {
  uint64_t messages_sent = 0;
  uint64_t messages_received = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;

  bool operator==(const Traffic&) const = default;
};

struct Status {
  // No field is a bool, since its reader must cope with any bytes.
  struct Summary {
    uint64_t id = 0;
    // Random, and the same for all endpoints of a process.
    uint64_t process = 0;
    HostName host{};
    int32_t pid = 0;
    // As the launcher has given them, or negative.
    int32_t rank = -1;
    int32_t ranks = -1;
    Mpi mpi = Mpi::unknown;
    uint8_t is_probing = 0;
    uint16_t padding = 0;
    // By its own clock; and how long ago its application last polled.
    Nanos time = 0;
    Nanos away = 0;
    // As in WaitMeter.
    Nanos waited = 0;
    Nanos worked = 0;
    Nanos computed_beside = 0;
    Traffic traffic{};
    uint64_t rma_operations = 0;
    uint64_t peers_failed = 0;
    uint64_t outages_survived = 0;
    uint64_t peer_count = 0;
    // Equal for endpoints whose address vectors, with themselves added, have the same members.
    uint64_t directory = 0;
  };

  struct Operation {
    enum Kind : uint8_t {
      receive,
      unexpected,
      // It waits for its receive.
      send,
      // It needs nothing of either application but polls.
      transfer,
    };

    // 0 for any.
    uint64_t peer = 0;
    uint64_t tag = 0;
    uint64_t ignore = 0;
    Kind kind = receive;
    uint8_t has_tag = 0;
    std::array<uint8_t, 6> padding{};
  };

  struct Peer {
    uint64_t id = 0;
    // As its hello has given them.
    HostName host{};
    int32_t pid = 0;
    int32_t rank = -1;
    Traffic traffic{};
    Nanos waited_for = 0;
    Trouble trouble = Trouble::none;
    std::array<uint8_t, 7> padding{};
  };

  // All its links to one host that have the same path and addresses.
  struct Route {
    enum State : uint8_t { up, left_out, cut };

    HostName host{};
    Ip own_ip{};
    Ip peer_ip{};
    uint64_t bytes_received = 0;
    uint64_t recoveries = 0;
    // In bytes a second: the best that one peer's large transfers have lately had, or 0.
    uint64_t speed = 0;
    // As in LinkHealth: the longest, the shortest, and two sums.
    Nanos round_trip = 0;
    Nanos least_round_trip = 0;
    uint64_t segments = 0;
    uint64_t retransmissions = 0;
    // An fi_keel_path.
    uint8_t path = 0;
    State state = up;
    std::array<uint8_t, 6> padding{};
  };

  std::string encode() const;
  // Nothing if it is malformed. Host names are made fit to print.
  static std::optional<Status> decode(std::string_view bytes);

  Summary summary;
  // The newest receives, and the oldest of the rest.
  std::vector<Operation> operations;
  // Those in trouble, those awaited, and then the busiest.
  std::vector<Peer> peers;
  std::vector<Route> routes;
  // Its process's other endpoints, those peers, and its address vector unless the asker has that.
  std::vector<Contact> contacts;
};

}  // namespace keel::inspect

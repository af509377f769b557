// Everything that an endpoint keeps about another.
#pragma once

#include <list>
#include <vector>

#include "proto/channel.h"
#include "proto/records.h"

namespace keel::proto {

struct HeldPacket {
  PacketHeader header;
  std::vector<std::byte> payload;
};

struct Peer {
  Channel channel;
  // In the courier's list while anything waits to be sent or confirmed.
  ListHook in_busy;
  // Eager payload that we may still send; that the peer has sent and not been repaid for; and
  // the part of that which is no longer held here.
  uint32_t credit = kEagerWindow;
  uint32_t debt = 0;
  uint32_t repayable = 0;
  uint32_t acks_owed = 0;
  // The message whose remaining packets come next.
  Arrival* assembling = nullptr;
  // Its place in the address vector, if known.
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  // Address vector entries and arrivals that point here; and receives that name it.
  size_t holds = 0;
  size_t directed_receives = 0;

  // Protocol packets that found no room. They go first, then `queued`, then `streams`.
  std::list<HeldPacket> held;
  List<Operation> queued;
  size_t queued_count = 0;
  List<Source, &Source::in_streams> streams;

  // Sent, and waiting for the peer's answers, which come in this order.
  List<Operation> unanswered;
  size_t unanswered_count = 0;
  // Sent, and waiting for the transport to confirm it.
  List<Operation> unconfirmed;

  List<Transfer> transfers;
  // How many of them our application started, and how many of those are RMA.
  size_t own_transfers = 0;
  size_t own_rma_transfers = 0;
  List<Arrival, &Arrival::in_peer> injected_offers;

  // Transfers that wait for the peer's packets but could be read instead.
  List<Sink, &Sink::in_pulls> pulls;
  ListHook in_pulling;
  // The sink that takes lead packets, which belong to the latest offer; or 0.
  uint64_t lead_sink = 0;
  // Whether the peer had a use for lead packets with our last offer.
  bool takes_leads = false;
  bool data_came = false;
  Nanos last_data = 0;
  Nanos last_transfer_end = 0;

  ListHook in_table;
  Address address;
  uint64_t service_key = 0;
  // A service that is not there yet is tried again until `last_try`.
  Nanos next_try = 0;
  Nanos last_try = 0;
  bool awaited_before = false;
  // Once set, the peer has been given up for good.
  Error failure;

  bool is_awaited() const {
    return directed_receives != 0 || queued_count != 0 || unanswered_count != 0 ||
           !transfers.empty() || assembling != nullptr;
  }

  // Ends the link to a peer that broke the protocol.
  [[gnu::cold, gnu::noinline]] void reject(const char* what) const {
    channel.abort({FI_EIO, format("the peer sent %s", what)});
  }
};

}  // namespace keel::proto

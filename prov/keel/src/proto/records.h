// The state of operations in progress.
#pragma once

#include <rdma/fi_eq.h>

#include <array>
#include <memory>

#include "base/range.h"
#include "memory/regions.h"
#include "proto/copy_planner.h"
#include "proto/matcher.h"
#include "proto/wire.h"

namespace keel::proto {

struct Peer;

// An FI_MULTI_RECV buffer is released by the last completion of the messages placed in it.
struct SharedBuffer {
  size_t users = 1;
  bool used = false;
};

// How an operation's end is made known.
struct Report {
  // The flags also choose the queue and the counter. With none, nothing is reported.
  fi_cq_tagged_entry entry;
  // Whether success is written to the queue. A failure always is.
  bool to_queue;
  SharedBuffer* shared;
  // The bytes of a message that its receive cannot hold.
  size_t overflow;
};

// A send, RMA or atomic that the application started here.
struct Operation {
  ListHook hook;
  PacketHeader header;
  // The FI_* flags of the call.
  uint64_t flags;
  Report report;
  IoList data;
  IoList compare;
  IoList result;
  // `header.length` of them are in use, unless this is a message.
  TargetRange ranges[kMostRanges];
  size_t sent = 0;
  // The channel's count after its last packet.
  uint64_t ticket;
  // Holds `data` and `compare` if an FI_INJECT call had to wait.
  std::unique_ptr<std::byte[]> copy;

  Kind kind() const { return static_cast<Kind>(header.kind); }
};

struct Receive : Wanted {
  IoList into;
  void* context;
  // The FI_* flags of the call, with FI_TAGGED or FI_MSG.
  uint64_t flags;
  SharedBuffer* shared = nullptr;
};

// A message that has no receive yet, or has not all come.
struct Arrival : Waiting {
  Peer* peer;
  PacketHeader header;
  size_t size;
  size_t filled = 0;
  // Set while the payload is still with the sender.
  bool offered = false;
  // Whether the sender is owed credit for it.
  bool charged = false;
  Offer offer;
  ListHook in_peer;
  // Null until it is matched.
  Receive* receive = nullptr;
  std::unique_ptr<std::byte[]> large;
  std::byte small[kFreePayload];

  std::byte* storage() { return large ? large.get() : small; }
};

using RegionSet = std::array<memory::Region*, kMostRanges>;

// What both ends of a large transfer have in common.
struct Transfer {
  ListHook hook;
  uint64_t id = 0;
  Peer* peer = nullptr;
  bool is_source = false;
  // Started by this endpoint's application, so a fence waits for it.
  bool is_own = false;
  bool is_rma = false;
  // The device is at work on it.
  bool in_flight = false;
  IoList data;
  RemoteKey rkey;
  Report report{};
  RegionSet regions{};
};

// The end that has the bytes.
struct Source : Transfer {
  ListHook in_streams;
  uint64_t sink = 0;
  Range unsent;
  // The bytes that followed the offer unasked.
  size_t led = 0;
  std::unique_ptr<std::byte[]> copy;
};

// The end that wants them.
struct Sink : Transfer {
  ListHook in_pulls;
  // 0 for an RMA read, whose source has no id.
  uint64_t source = 0;
  // Where we can read the bytes ourselves, if anywhere.
  RemoteBuffer remote;
  // What remains for us to read, and what we have asked the source for.
  Range ours;
  Range theirs;
  CopyPlanner* planner = nullptr;
  CopyMethod method = CopyMethod::pipelined;
  size_t size = 0;
  Nanos started = 0;
  Nanos own_time = 0;
};

}  // namespace keel::proto

// An endpoint on the simulated network, with the calls that ofi/ would make on it.
#pragma once

#include "core/worker.h"
#include "prov/keel/test/sim/heap.h"
#include "prov/keel/test/sim/network.h"

namespace keel::sim {

struct Event {
  fi_cq_tagged_entry entry;
  Error error;
  size_t overflow;
};

struct RmaCall {
  proto::Kind kind;
  // An atomic adds the first word to the target, and fetches into the second.
  IoList buffer;
  uint64_t address;
  uint64_t key;
  void* context;
  uint64_t flags;
};

class Node {
 public:
  // Ids start at 1.
  Node(Network& network, uint64_t own_id, const proto::ProtocolOptions& options = {1024, false});
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  static Address address_of(uint64_t id);
  // Inserts the address if need be.
  fi_addr_t index_of(uint64_t peer);
  void remove_address(uint64_t peer);

  // Runs `body()` as a data transfer call, with allocations that may fail.
  template <class Body>
  int call(Body body) {
    const InKeel keel;
    try {
      return body();
    } catch (const std::bad_alloc&) {
      return worker->call_lacked_memory();
    }
  }
  int send(uint64_t to, const proto::SendCall& message);
  // A source of 0 means any. FI_PEEK, and FI_CLAIM without it, choose those calls.
  int receive(uint64_t source, proto::ReceiveCall wanted);
  int access(uint64_t target, const RmaCall& rma);
  void progress();
  void progress_in_background();
  // What its device would let a peer reach.
  std::byte* reach(RemoteBuffer region, size_t size, Access access);
  // Returns true, having destroyed the worker, when it has closed.
  bool close_step();

  std::optional<Event> next_event();
  const Stats& stats() const { return worker->stats(); }

  const uint64_t id;
  core::Resources resources{false};
  proto::Counter sends{false};
  std::optional<core::Worker> worker;

 private:
  Network& network_;
  core::AddressTable addresses_;
  proto::CompletionQueue queue_{false};
  unsigned polls_ = 0;
  fi_cq_tagged_entry loan_[4];
  std::span<fi_cq_tagged_entry> loaned_;
};

}  // namespace keel::sim

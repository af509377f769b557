// Two endpoints on the simulated network, for scenarios.
#pragma once

#include "fabtests/harness/runner.h"
#include "prov/keel/test/sim/node.h"

namespace keel::sim {

// A group of tests that is left out when KEEL_SEEDS asks for a run of its own length.
constexpr unsigned kLarge = 2;

constexpr uint64_t kTaggedCall = FI_TAGGED | FI_COMPLETION;
constexpr size_t kWindow = proto::Windows().envelopes;

struct Duo {
  explicit Duo(const NetworkShape& shape = {},
               const proto::ProtocolOptions& options = {1024, false})
      : network(1, shape), a(network, 1, options), b(network, 2, options) {}

  void turn(Nanos time = 10 * kMicrosecond) {
    network.time += time;
    network.carry_all();
    for (Node* node : {&a, &b})
      if (node->worker) node->progress();
  }
  void run_for(Nanos time, Nanos step = 10 * kMillisecond) {
    for (const Nanos end = network.time + time; network.time < end;) turn(step);
  }
  Event await(Node& node, Nanos step = 10 * kMicrosecond) {
    for (int turns = 0; turns < 100000; ++turns, turn(step))
      if (const std::optional<Event> event = node.next_event()) return *event;
    throw std::runtime_error("no completion came");
  }

  int inject(uint64_t tag, size_t size = 8) {
    return a.send(2, {{bytes, size}, tag, 0, nullptr, FI_TAGGED | FI_INJECT});
  }
  // In no time, so that no overdraft is granted.
  size_t inject_until_refused(size_t size = 8) {
    size_t count = 0;
    for (int refusals = 0; refusals < 100; turn(0))
      inject(1, size) == 0 ? (++count, refusals = 0) : ++refusals;
    return count;
  }
  void post(uint64_t tag, uint64_t source = 0) {
    CHECK_EQ(b.receive(source, {{bytes, 8}, tag, 0, nullptr, nullptr, kTaggedCall}), 0);
  }
  // Lets b's device serve puts and gets. It must come before the first link.
  void serve_rma_by_device() {
    network.serve_alone = [this](uint64_t, RemoteBuffer where, size_t size, Access access) {
      return b.reach(where, size, access);
    };
  }
  void open_region() {
    region.start = reinterpret_cast<uintptr_t>(memory.data());
    region.size = memory.size();
    region.access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    b.resources.regions.add(region);
  }

  std::byte bytes[proto::kInjectLimit] = {};
  std::vector<std::byte> memory = std::vector<std::byte>(1 << 16);
  memory::Region region;
  Network network;
  Node a;
  Node b;
};

}  // namespace keel::sim

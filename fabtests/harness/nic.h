// Makes soft RoCE act like other devices, by standing between a process and libibverbs. The kernel
// still carries all traffic.
//
// KEEL_TEST_NIC names the device: mlx5, hfi1, e810, bnxt_re, mana, or tiny for the least of
// everything. KEEL_TEST_MOST_QPS limits the process's queue pairs, as other ranks on the node
// would.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <vector>

namespace keel::test {

struct NicControls {
  // So many of the next attempts fail in each way.
  std::atomic<int> address_errors{0};
  std::atomic<int> route_errors{0};
  std::atomic<int> full_backlogs{0};
  // Called once, just before the next request is sent.
  std::function<void()> before_request;
  // Gets the private data of each request, and may change it.
  std::function<void(std::span<std::byte>)> on_request;
  // The rejections that reach this process with no private data seem to come from the peer's
  // kernel.
  bool blames_kernel = false;

  // For a device on InfiniBand.
  bool has_ipoib = true;
  bool lids_lead_nowhere = false;
  bool fork_moves_pages = false;
  // Its table of P_Keys.
  std::vector<uint16_t> partitions{0xffff};

  // The devices that are opened from now on have the events of `raise_event` in place of their own.
  bool takes_events = false;
  // An rdma_cm_event_type for the latest listener, which comes with the next look at its channel.
  std::atomic<int> listener_event{-1};

  // What has been seen.
  std::atomic<int> most_queue_pairs{0};
  std::atomic<int> routes_by_lid{0};
  std::atomic<int> requests{0};
  std::atomic<int> listeners{0};
  std::atomic<int> refused_arms{0};
  // Tests of a path, and empty writes.
  std::atomic<int> tests_posted{0};
  std::atomic<int> probes_posted{0};
  // The P_Key of the latest queue pair.
  std::atomic<int> partition{0};
  // Those that there are now, whose own keys give a peer that right.
  std::atomic<int> readable_registrations{0};
  std::atomic<int> writable_registrations{0};
  // The queue pairs that the latest request, until it is rejected, and the latest acceptance named.
  std::atomic<unsigned> requested_with{0};
  std::atomic<unsigned> accepted_with{0};
  std::atomic<bool> has_named_twice{false};
  std::atomic<int> relaxed_registrations{0};
  std::atomic<int> strict_registrations{0};
  std::atomic<int> service_level{-1};
  // As the kernel reports it, and as the connection manager was told.
  std::atomic<int> traffic_class{-1};
  std::atomic<int> type_of_service{-1};
};

inline NicControls nic;

// Puts every queue pair of this process in the error state.
void fail_queue_pairs();

// For each open device that takes events. The type is an ibv_event_type.
void raise_event(int type, unsigned port = 1);
// Their descriptors hang up after the last event, as the kernel's do.
void remove_devices();
// How often an epoll set of this process still has one of those.
size_t watchers_of_removed_devices();

}  // namespace keel::test

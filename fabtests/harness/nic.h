// Makes soft RoCE act like other devices, by standing between a process and libibverbs. The kernel
// still carries all traffic.
//
// KEEL_TEST_NIC names the device: mlx5, hfi1, e810, bnxt_re, or tiny for the least of everything.
// KEEL_TEST_MOST_QPS limits the process's queue pairs, as other ranks on the node would.
#pragma once

#include <atomic>
#include <functional>
#include <span>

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

  // What has been seen.
  std::atomic<int> most_queue_pairs{0};
  std::atomic<int> routes_by_lid{0};
  // The queue pairs that the latest request and the latest acceptance named.
  std::atomic<unsigned> requested_with{0};
  std::atomic<unsigned> accepted_with{0};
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

}  // namespace keel::test

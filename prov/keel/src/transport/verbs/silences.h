// Which RDMA addresses this process has found silent, so that it waits for none of them twice.
#pragma once

#include <mutex>
#include <set>
#include <string_view>

#include "base/address.h"

namespace keel::verbs {

// There is one for the process, since an MPI opens several domains. Any thread may call it.
class Silences {
 public:
  // Why an attempt to connect to `ip` is likely to go unanswered, or nothing.
  std::string_view expected_silence(const Ip& ip) noexcept {
    const std::lock_guard guard(mutex_);
    if (silent_.contains(ip.bytes)) return "RDMA traffic to that host has gone unanswered";
    return has_met_silence_ && !has_crossed_
               ? "RDMA traffic between this job's hosts has gone unanswered"
               : "";
  }

  void note_silence(const Ip& ip) noexcept {
    const std::lock_guard guard(mutex_);
    has_met_silence_ = true;
    try {
      silent_.insert(ip.bytes);
    } catch (const std::bad_alloc&) {
      // The next attempt finds the address silent again.
    }
  }
  // A peer has found an RDMA address silent. This counts only until another host has answered us.
  void note_peers_silence() noexcept {
    const std::lock_guard guard(mutex_);
    has_met_silence_ = true;
  }
  // For an address other than our own, whose traffic crosses the fabric.
  void note_answer(const Ip& ip) noexcept {
    const std::lock_guard guard(mutex_);
    has_crossed_ = true;
    silent_.erase(ip.bytes);
  }

 private:
  // No other lock is taken under it.
  std::mutex mutex_;
  std::set<decltype(Ip::bytes)> silent_;
  bool has_met_silence_ = false;
  bool has_crossed_ = false;
};

}  // namespace keel::verbs

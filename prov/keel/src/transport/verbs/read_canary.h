// Shows whether an RDMA read that was reported done did reach its end.
//
// Soft RoCE reports success, and then stops the queue pair, if a packet that it does not expect
// comes in the midst of the response. That can be a repeated ACK or, before Linux 6.2, the NAK that
// a responder sends when its interface's queue is full. Responses are placed in order, so a canary
// on the last bytes outlasts a read that was cut short. A canary that remains is no proof of a
// short read: from a buffer that the peer reads meanwhile, the canary can come back as payload.
#pragma once

#include <cstring>
#include <span>

#include "base/hash.h"

namespace keel::verbs {

class ReadCanary {
 public:
  static constexpr size_t kSize = sizeof(uint64_t);

  ReadCanary() = default;
  // A response of one packet needs no canary.
  ReadCanary(std::span<std::byte> destination, const void* request) {
    if (destination.size() <= kSmallestMtu) return;
    place_ = destination.last(kSize).data();
    const uint64_t canary = canary_of(request);
    std::memcpy(&covered_, place_, sizeof covered_);
    std::memcpy(place_, &canary, sizeof canary);
  }

  // Whether the canary could lie in two packets, of which only the first comes. The canary then
  // needs a work request of its own.
  static bool is_split(size_t size) {
    return size > kSmallestMtu && size % kSmallestMtu != 0 && size % kSmallestMtu < kSize;
  }

  explicit operator bool() const { return place_ != nullptr; }

  // If the canary is still there, puts back the bytes that it covered and returns true.
  bool take_back(const void* request) const {
    const uint64_t canary = canary_of(request);
    if (std::memcmp(place_, &canary, sizeof canary) != 0) return false;
    std::memcpy(place_, &covered_, sizeof covered_);
    return true;
  }

 private:
  static constexpr size_t kSmallestMtu = 256;

  // Scrambled, so that no payload ends in it; and each request's own, since reads may overlap.
  static uint64_t canary_of(const void* request) {
    return mix(~reinterpret_cast<uintptr_t>(request));
  }

  std::byte* place_ = nullptr;
  uint64_t covered_ = 0;
};

}  // namespace keel::verbs

// Keeps a sender from outrunning the buffers that its receiver has posted. A device would pause
// such a sender and try again, which on a shared receive queue stalls the other senders too.
//
// A packet takes one credit. Notices take none, or credit could not be returned; each link has a
// spare buffer for them, and if that is in use the sender's device tries again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace keel::verbs {

constexpr uint32_t kLeastWindow = 2;
// Twice a send queue, since credit goes back in halves.
constexpr uint32_t kLargestWindow = 128;

// The receiver's account of one sender.
class CreditWindow {
 public:
  explicit CreditWindow(uint32_t size) : size_(size), granted_(size), in_use_(size) {}

  // The buffers that are set aside for the sender.
  uint32_t size() const { return size_; }
  // The buffers that the sender may still fill, or has filled and we have yet to post again.
  uint32_t in_use() const { return in_use_; }
  uint32_t owed() const { return size_ - in_use(); }
  // Whether the credit that is owed is worth a notice. Any packet carries what is owed anyway.
  bool is_due() const { return owed() > size_ / 2 || (granted_ == 0 && owed() != 0); }

  // For a packet that has come. Returns false if it had no credit.
  bool charge() {
    if (granted_ == 0) return false;
    --granted_;
    return true;
  }
  void reposted(uint32_t count) { in_use_ -= count; }
  void repaid(uint32_t count) {
    granted_ += count;
    in_use_ += count;
  }
  // Returns false if the sender did not have `count` credits to spare.
  bool surrendered(uint32_t count) {
    if (count > granted_ || granted_ - count < kLeastWindow) return false;
    granted_ -= count;
    in_use_ -= count;
    return true;
  }
  // Comes as near to `wanted` as it can at once.
  void resize(uint32_t wanted) { size_ = std::max({wanted, in_use(), kLeastWindow}); }

 private:
  uint32_t size_;
  uint32_t granted_;
  uint32_t in_use_;
};

}  // namespace keel::verbs

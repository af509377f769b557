// An address vector's contents.
#pragma once

#include <rdma/fabric.h>

#include <deque>
#include <mutex>
#include <queue>
#include <unordered_map>

#include "base/address.h"

namespace keel::core {

// Several workers may share it. Each call takes its lock, and no other lock is taken inside.
class AddressTable {
 public:
  // Takes the lowest free index, as FI_AV_TABLE requires.
  fi_addr_t insert(const Address& address);
  // Returns the removed address. Throws an Error unless the index is in use.
  Address remove(fi_addr_t index);
  // Throws an Error unless the index is in use.
  Address at(fi_addr_t index) const;
  // The lowest index that leads to this endpoint, or FI_ADDR_NOTAVAIL.
  fi_addr_t find(const Address& address) const noexcept;
  std::vector<Address> all() const;
  size_t size() const noexcept {
    const std::lock_guard guard(mutex_);
    return entries_.size() - free_.size();
  }

 private:
  const Address& entry(fi_addr_t index) const;
  fi_addr_t find(uint64_t key, bool by_service) const;

  // Workers on several threads look addresses up while the application inserts. No other lock is
  // taken under it.
  mutable std::mutex mutex_;
  // A deque, because a vector may keep as much spare capacity as it has entries.
  std::deque<Address> entries_;
  std::unordered_multimap<uint64_t, fi_addr_t> by_key_;
  std::priority_queue<fi_addr_t, std::vector<fi_addr_t>, std::greater<>> free_;
};

}  // namespace keel::core

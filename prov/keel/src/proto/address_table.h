// An address vector's contents.
#pragma once

#include <rdma/fabric.h>

#include <deque>
#include <queue>
#include <unordered_map>

#include "base/address.h"

namespace keel::proto {

class AddressTable {
 public:
  // Takes the lowest free index, as FI_AV_TABLE requires.
  fi_addr_t insert(const Address& address);
  void remove(fi_addr_t index);
  // Null unless the index is in use.
  const Address* at(fi_addr_t index) const {
    return index < entries_.size() && entries_[index].magic != 0 ? &entries_[index] : nullptr;
  }
  // The lowest index that leads to this endpoint, or FI_ADDR_NOTAVAIL.
  fi_addr_t find(const Address& address) const;

 private:
  fi_addr_t find(uint64_t key, bool by_service) const;

  // A deque does not keep spare room for as many entries again.
  std::deque<Address> entries_;
  std::unordered_multimap<uint64_t, fi_addr_t> by_key_;
  std::priority_queue<fi_addr_t, std::vector<fi_addr_t>, std::greater<>> free_;
};

}  // namespace keel::proto

#include "proto/address_table.h"

namespace keel::proto {
namespace {

uint64_t key_of(const Address& address) {
  return address.id != 0 ? address.id : address.service_key();
}

}  // namespace

fi_addr_t AddressTable::insert(const Address& address) {
  fi_addr_t index = entries_.size();
  if (free_.empty()) {
    entries_.push_back(address);
  } else {
    index = free_.top();
    free_.pop();
    entries_[index] = address;
  }
  by_key_.emplace(key_of(address), index);
  return index;
}

void AddressTable::remove(fi_addr_t index) {
  auto entry = by_key_.equal_range(key_of(entries_[index])).first;
  while (entry->second != index) ++entry;
  by_key_.erase(entry);
  entries_[index].magic = 0;
  free_.push(index);
}

fi_addr_t AddressTable::find(const Address& address) const {
  const fi_addr_t by_id = address.id != 0 ? find(address.id, false) : FI_ADDR_NOTAVAIL;
  return std::min(
      by_id, address.has(Address::kNamed) ? find(address.service_key(), true) : FI_ADDR_NOTAVAIL);
}

fi_addr_t AddressTable::find(uint64_t key, bool by_service) const {
  fi_addr_t lowest = FI_ADDR_NOTAVAIL;
  for (auto [entry, last] = by_key_.equal_range(key); entry != last; ++entry)
    if ((entries_[entry->second].id == 0) == by_service) lowest = std::min(lowest, entry->second);
  return lowest;
}

}  // namespace keel::proto

#include "core/address_table.h"

#include <cinttypes>

namespace keel::core {
namespace {

uint64_t key_of(const Address& address) {
  return address.id != 0 ? address.id : address.service_key();
}

}  // namespace

fi_addr_t AddressTable::insert(const Address& address) {
  const std::lock_guard guard(mutex_);
  const fi_addr_t index = free_.empty() ? entries_.size() : free_.top();
  const auto key = by_key_.emplace(key_of(address), index);
  if (!free_.empty()) {
    free_.pop();
    entries_[index] = address;
    return index;
  }
  try {
    entries_.push_back(address);
  } catch (const std::bad_alloc&) {
    by_key_.erase(key);
    throw;
  }
  return index;
}

const Address& AddressTable::entry(fi_addr_t index) const {
  if (index >= entries_.size() || entries_[index].magic == 0)
    throw Error(FI_EINVAL, format("fi_addr %" PRIu64 " is not in the address vector", index));
  return entries_[index];
}

Address AddressTable::at(fi_addr_t index) const {
  const std::lock_guard guard(mutex_);
  return entry(index);
}

std::vector<Address> AddressTable::all() const {
  const std::lock_guard guard(mutex_);
  std::vector<Address> used;
  for (const Address& each : entries_)
    if (each.magic != 0) used.push_back(each);
  return used;
}

Address AddressTable::remove(fi_addr_t index) {
  const std::lock_guard guard(mutex_);
  const Address address = entry(index);
  free_.push(index);
  auto key = by_key_.equal_range(key_of(address)).first;
  while (key->second != index) ++key;
  by_key_.erase(key);
  entries_[index].magic = 0;
  return address;
}

fi_addr_t AddressTable::find(const Address& address) const noexcept {
  const std::lock_guard guard(mutex_);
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

}  // namespace keel::core

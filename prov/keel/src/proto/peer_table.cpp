#include "proto/peer_table.h"

#include <cinttypes>

namespace keel::proto {

PeerTable::~PeerTable() { peers_.clear_and_dispose(std::default_delete<Peer>()); }

Peer& PeerTable::resolve(fi_addr_t index) {
  const Address* address = addresses_ != nullptr ? addresses_->at(index) : nullptr;
  if (address == nullptr)
    throw Error(FI_EINVAL, format("fi_addr %" PRIu64 " is not in the address vector", index));
  if (index >= slots_.size()) slots_.resize(index + 1);
  Peer& peer = of(*address);
  slots_[index] = &peer;
  ++peer.holds;
  return peer;
}

// A peer known only by its service becomes the first endpoint seen to have that service.
Peer* PeerTable::find(const Address& address) {
  if (const auto found = by_id_.find(address.id); found != by_id_.end()) return found->second;
  if (!address.has(Address::kNamed)) return nullptr;
  const auto found = by_service_.find(address.service_key());
  if (found == by_service_.end()) return nullptr;
  return address.id == 0 || found->second->address.id == 0 ? found->second : nullptr;
}

Peer& PeerTable::of(const Address& address) {
  Peer* peer = find(address);
  if (peer == nullptr) {
    peer = new Peer;
    peers_.push_back(*peer);
    peer->address = address;
    peer->service_key = address.service_key();
    if (address.has(Address::kNamed)) by_service_[peer->service_key] = peer;
  }
  identify(*peer, address);
  return *peer;
}

void PeerTable::identify(Peer& peer, const Address& address) {
  if (address.id == 0 || (peer.address.id != 0 && peer.address.id != address.id)) return;
  if (by_id_.try_emplace(address.id, &peer).second) peer.address = address;
}

void PeerTable::forget(fi_addr_t index) {
  Peer* holder = index < slots_.size() ? std::exchange(slots_[index], nullptr) : nullptr;
  if (holder != nullptr) --holder->holds;
  for (Peer* peer : {holder, find(*addresses_->at(index))})
    if (peer != nullptr && peer->index == index) peer->index = FI_ADDR_NOTAVAIL;
}

std::string PeerTable::describe(Peer& peer) const {
  const fi_addr_t index = index_of(peer);
  return index != FI_ADDR_NOTAVAIL ? format("peer %" PRIu64, index) : "peer " + peer.address.text();
}

void PeerTable::release_service(const Peer& peer) {
  const auto found = by_service_.find(peer.service_key);
  if (found != by_service_.end() && found->second == &peer) by_service_.erase(found);
}

void PeerTable::give_up(Peer& peer, Error cause) {
  index_of(peer);
  peer.failure = std::move(cause);
  release_service(peer);
}

void PeerTable::destroy_if_unused(Peer& peer) {
  if (peer.channel || peer.holds != 0 || peer.is_awaited()) return;
  by_id_.erase(peer.address.id);
  release_service(peer);
  delete &peer;
}

}  // namespace keel::proto

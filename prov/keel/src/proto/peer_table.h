// An endpoint's peers. One is made when it is first used, so an unused address costs nothing here.
#pragma once

#include <unordered_map>
#include <vector>

#include "proto/address_table.h"
#include "proto/peer.h"

namespace keel::proto {

class PeerTable {
 public:
  PeerTable() = default;
  PeerTable(const PeerTable&) = delete;
  PeerTable& operator=(const PeerTable&) = delete;
  ~PeerTable();

  void bind(const AddressTable& addresses) { addresses_ = &addresses; }

  // Throws if the index is not in the address vector.
  Peer& at(fi_addr_t index) {
    return index < slots_.size() && slots_[index] != nullptr ? *slots_[index] : resolve(index);
  }
  Peer& of(const Address& address);
  // For a peer that was known only by its service.
  void identify(Peer& peer, const Address& address);
  // Called before the index leaves the address vector.
  void forget(fi_addr_t index);

  fi_addr_t index_of(Peer& peer) const {
    if (peer.index == FI_ADDR_NOTAVAIL && addresses_ != nullptr)
      peer.index = addresses_->find(peer.address);
    return peer.index;
  }
  std::string describe(Peer& peer) const;

  // Frees its service for a successor.
  void give_up(Peer& peer, Error cause);
  void destroy_if_unused(Peer& peer);
  List<Peer, &Peer::in_table>& all() { return peers_; }

 private:
  [[gnu::cold]] Peer& resolve(fi_addr_t index);
  Peer* find(const Address& address);
  void release_service(const Peer& peer);

  std::vector<Peer*> slots_;
  const AddressTable* addresses_ = nullptr;
  // Owns every peer.
  List<Peer, &Peer::in_table> peers_;
  std::unordered_map<uint64_t, Peer*> by_id_;
  std::unordered_map<uint64_t, Peer*> by_service_;
};

}  // namespace keel::proto

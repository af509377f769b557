#include "core/peer_table.h"

#include <cinttypes>

#include "association/associations.h"
#include "core/loss_report.h"

namespace keel::core {
namespace {

// For a peer that has never said who it is.
std::string place_of(const Address& address) {
  return address.ip.is_relative() && address.node == this_node() ? " on this host"
         : address.ip.is_unspecified()                           ? " on a host with no IP address"
                                                                 : " on host " + address.ip.text();
}

}  // namespace

PeerTable::~PeerTable() { peers_.clear_and_dispose(std::default_delete<PeerEntry>()); }

PeerEntry& PeerTable::resolve(fi_addr_t index) {
  if (addresses_ == nullptr) throw Error(FI_EINVAL, "the endpoint has no address vector");
  const Address address = addresses_->at(index);
  if (index >= slots_.size()) slots_.resize(index + 1);
  slot_count_ = slots_.size();
  PeerEntry* old = address.id != 0 ? predecessor_of(address) : nullptr;
  if (old != nullptr && old->link == nullptr && !old->is_between_links()) forget_id(*old);
  PeerEntry& peer = of(address);
  // A peer that connected to us gave less than its whole address, and left out its secret.
  if (address.id != 0) peer.address = address;
  peer.is_service |= address.id == 0;
  slots_[index] = &peer;
  ++peer.references;
  return peer;
}

// A peer known only by its service becomes the first endpoint seen to have that service.
PeerEntry* PeerTable::find(const Address& address) noexcept {
  if (const auto found = by_id_.find(address.id); found != by_id_.end()) return &*found;
  if (!address.has(Address::kNamed)) return nullptr;
  const auto found = by_service_.find(address.service_key());
  if (found == by_service_.end()) return nullptr;
  return address.id == 0 || found->address.id == 0 ? &*found : nullptr;
}

bool PeerTable::has_met(const Address& address) const noexcept {
  const auto found = by_id_.find(address.id);
  return found != by_id_.end() && found->service_key == address.service_key();
}

PeerEntry& PeerTable::of(const Address& address) {
  PeerEntry* peer = find(address);
  if (peer == nullptr) {
    peer = new PeerEntry;
    peers_.push_back(*peer);
    associations_.add(*peer);
    ++count_;
    peer->address = address;
    peer->service_key = address.service_key();
    // An entry by which the application names a service keeps its place in `by_service_`, so that
    // it can stand for the service's next endpoint.
    if (address.has(Address::kNamed) && predecessor_of(address) == nullptr) {
      by_service_.erase(peer->service_key);
      by_service_.insert(*peer);
    }
  }
  identify(*peer, address);
  return *peer;
}

void PeerTable::identify(PeerEntry& peer, const Address& address) noexcept {
  if (address.id == 0 || peer.by_id.is_linked() || by_id_.count(address.id) != 0) return;
  peer.address = address;
  by_id_.insert(peer);
}

void PeerTable::forget_id(PeerEntry& peer) noexcept {
  peer.by_id.unlink();
  peer.address.id = 0;
  peer.address.secret = {};
  peer.address.flags = Address::kAnyService;
}

PeerEntry* PeerTable::predecessor_of(const Address& address) noexcept {
  if (!address.has(Address::kNamed) || by_id_.count(address.id) != 0) return nullptr;
  const auto found = by_service_.find(address.service_key());
  return found != by_service_.end() && found->is_service && found->address.id != 0 ? &*found
                                                                                   : nullptr;
}

void PeerTable::forget(fi_addr_t index, const Address& address) noexcept {
  PeerEntry* holder = index < slots_.size() ? std::exchange(slots_[index], nullptr) : nullptr;
  if (holder != nullptr) --holder->references;
  for (PeerEntry* peer : {holder, find(address)}) {
    if (peer == nullptr) continue;
    peer->was_removed = true;
    note_maybe_unused(*peer);
    if (peer->index == index) peer->index = FI_ADDR_NOTAVAIL;
  }
}

fi_addr_t PeerTable::index_of(proto::Peer& peer) const noexcept {
  fi_addr_t& index = entry_of(peer).index;
  if (index == FI_ADDR_NOTAVAIL && addresses_ != nullptr) index = addresses_->find(peer.address);
  return index;
}

std::string PeerTable::describe(proto::Peer& peer) const {
  const fi_addr_t index = index_of(peer);
  const std::string identity = peer.identity.text();
  if (index == FI_ADDR_NOTAVAIL) return identity.empty() ? "peer " + peer.address.text() : identity;
  return format("peer %" PRIu64, index) + (identity.empty() ? "" : " (" + identity + ")");
}

// Reports a loss only if `cause` is the peer's own failure, since an operation may fail for other
// reasons.
void PeerTable::note_failure(proto::Peer& peer, const Error& cause) const noexcept {
  PeerEntry& entry = entry_of(peer);
  const bool is_lost = peer.failure
                           ? peer.fate != Fate::closed && cause.code() == peer.failure.code()
                           : entry.is_unreachable && cause.code() == entry.last_obstacle.code();
  if (is_lost && cause.code() != FI_ECANCELED) report_loss(entry, cause);
}

void PeerTable::report_loss(PeerEntry& peer, const Error& cause, size_t lost_sends,
                            bool has_lost_packets) const noexcept {
  if (std::exchange(peer.was_reported, true)) return;
  try {
    std::string lost = lost_sends != 0 ? format("Messages lost with it: %zu. ", lost_sends) : "";
    if (has_lost_packets) lost += "It had not confirmed the last that were reported as sent. ";
    core::report_loss(describe(peer) + (peer.identity.pid != 0 ? "" : place_of(peer.address)),
                      cause, lost);
  } catch (const std::bad_alloc&) {
    peer.was_reported = false;
  }
}

void PeerTable::destroy_if_unused(PeerEntry& peer) noexcept {
  // While we close, a peer that reconnects must hear that we are closing, and not that we have
  // forgotten it.
  if (associations_.closing_since) return;
  if (peer.link != nullptr || peer.references != 0 || peer.is_awaited() || peer.is_between_links())
    return;
  --count_;
  bytes_of_departed_.sent += peer.bytes.sent;
  bytes_of_departed_.received += peer.bytes.received;
  delete &peer;
}

void PeerTable::destroy_newly_unused() noexcept {
  while (!maybe_unused_.empty()) {
    PeerEntry& peer = maybe_unused_.front();
    maybe_unused_.pop_front();
    destroy_if_unused(peer);
  }
}

}  // namespace keel::core

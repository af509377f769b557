// An endpoint's peers. One is made when it is first used, so an unused address costs nothing here.
#pragma once

#include <boost/intrusive/set.hpp>
#include <vector>

#include "base/shortage.h"
#include "core/address_table.h"
#include "proto/completions.h"
#include "proto/peer.h"

namespace keel::core {

// A peer, with what the worker keeps about finding and watching it.
struct PeerEntry : proto::Peer {
  // Its link belongs to the transport that the worker inlines.
  bool is_inlined = false;
  // It has been taken out of the address vector.
  bool was_removed = false;
  // The application names the peer by its service, and so means whichever endpoint has that
  // service.
  bool is_service = false;
  // It was never met, for the reason in `last_obstacle`. The next operation tries afresh.
  bool is_unreachable = false;
  // Since the last link or obstacle, an operation that cannot be queued has got -FI_EAGAIN.
  bool got_eagain = false;
  // `got_eagain` was set when `last_obstacle` arose, so the next such operation gets that error.
  bool owes_error = false;
  // Since the peer last had a link, the user has been told that it is lost.
  bool was_reported = false;
  // Since the peer last had a link, it has been counted in peers_failed.
  bool counts_as_failed = false;
  bool was_awaited = false;
  // The peer's fate before it was revived, or `failed` if it refused a connection that a send
  // needed. Cleared when the peer has a link again.
  std::optional<Fate> last_fate;
  // While links are scarce or attempts are refused, no link is made before `next_probe` merely to
  // see that the peer is alive. The interval has doubled this many times.
  uint8_t probe_doublings = 0;
  // The last second in which the link's `progress` changed, or no operation was waiting for the
  // peer.
  uint32_t heard_at = 0;
  uint64_t progress = 0;
  Nanos next_probe = 0;
  // Its place in the address vector, if known.
  fi_addr_t index = FI_ADDR_NOTAVAIL;

  ListHook in_table;
  ListHook in_maybe_unused;
  SetHook by_id;
  SetHook by_service;
  uint64_t service_key = 0;
};

inline PeerEntry& entry_of(association::Association& peer) { return static_cast<PeerEntry&>(peer); }

class PeerTable final : public proto::PeerNames {
 public:
  explicit PeerTable(association::Associations& associations) : associations_(associations) {}
  PeerTable(const PeerTable&) = delete;
  PeerTable& operator=(const PeerTable&) = delete;
  ~PeerTable();

  void bind(const AddressTable& addresses) { addresses_ = &addresses; }

  // Null until `at` has been called for this index.
  PeerEntry* known(fi_addr_t index) const noexcept {
    return index < slot_count_ ? slots_[index] : nullptr;
  }
  // Throws if the index is not in the address vector.
  PeerEntry& at(fi_addr_t index) {
    PeerEntry* peer = known(index);
    return peer != nullptr ? *peer : resolve(index);
  }
  // Throws std::bad_alloc.
  PeerEntry& of(const Address& address);
  PeerEntry* find(const Address& address) noexcept;
  // Whether a peer is known with both the id and the service of `address`.
  bool has_met(const Address& address) const noexcept;
  // For a peer that was known only by its service.
  void identify(PeerEntry& peer, const Address& address) noexcept;
  // Undoes `identify`.
  static void forget_id(PeerEntry& peer) noexcept;
  // The peer that stands for the service of `address`, if that peer still has another endpoint's
  // id.
  PeerEntry* predecessor_of(const Address& address) noexcept;
  // Called after the index has left the address vector.
  void forget(fi_addr_t index, const Address& address) noexcept;

  fi_addr_t index_of(proto::Peer& peer) const noexcept override;
  std::string describe(proto::Peer& peer) const override;
  void note_failure(proto::Peer& peer, const Error& cause) const noexcept override;
  // Tells the user that the peer is lost, unless `was_reported` is set.
  void report_loss(PeerEntry& peer, const Error& cause, size_t lost_sends = 0,
                   bool has_lost_packets = false) const noexcept;

  void destroy_if_unused(PeerEntry& peer) noexcept;
  // For a peer that has just lost its link or its address. It is not destroyed at once, since the
  // caller may still point to it.
  void note_maybe_unused(PeerEntry& peer) noexcept { move_to(maybe_unused_, peer); }
  // Destroys the unused peers among those given to `note_maybe_unused`. Left to the periodic
  // checks, they would take memory in proportion to the rate at which peers come and go.
  void destroy_newly_unused() noexcept;
  List<PeerEntry, &PeerEntry::in_table>& all() { return peers_; }
  size_t size() const { return count_; }
  size_t address_count() const noexcept { return addresses_ != nullptr ? addresses_->size() : 0; }
  std::vector<Address> addresses() const {
    return addresses_ != nullptr ? addresses_->all() : std::vector<Address>();
  }
  // The sum over the peers that have been destroyed.
  const proto::ByteCounts& bytes_of_departed() const { return bytes_of_departed_; }

 private:
  struct IdOf {
    using type = uint64_t;
    uint64_t operator()(const PeerEntry& peer) const { return peer.address.id; }
  };
  // Intrusive, so that a peer can be identified when there is no memory.
  template <class Key, SetHook PeerEntry::*Hook>
  using Set = boost::intrusive::set<PeerEntry, boost::intrusive::key_of_value<Key>,
                                    boost::intrusive::member_hook<PeerEntry, SetHook, Hook>,
                                    boost::intrusive::constant_time_size<false>>;

  [[gnu::cold]] PeerEntry& resolve(fi_addr_t index);

  association::Associations& associations_;
  std::vector<PeerEntry*> slots_;
  // Equals `slots_.size()`, and takes fewer instructions to read.
  size_t slot_count_ = 0;
  const AddressTable* addresses_ = nullptr;
  // Owns every peer.
  List<PeerEntry, &PeerEntry::in_table> peers_;
  size_t count_ = 0;
  proto::ByteCounts bytes_of_departed_;
  List<PeerEntry, &PeerEntry::in_maybe_unused> maybe_unused_;
  Set<IdOf, &PeerEntry::by_id> by_id_;
  Set<KeyIn<PeerEntry, uint64_t, &PeerEntry::service_key>, &PeerEntry::by_service> by_service_;
};

}  // namespace keel::core

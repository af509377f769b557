// Moves large payloads, for messages and RMA alike: directly where a link can, else in fragments.
//
// The source announces a payload with an RTS, and the sink decides. The sink may read the bytes,
// ask for them with a CTS, or do half of each, and it ends with a FIN. When direct access fails at
// any point, the same range is sent in fragments. rendezvous_source.cpp and rendezvous_sink.cpp
// have the two ends.
#pragma once

#include "base/id_table.h"
#include "proto/tx.h"

namespace keel::proto {

struct UnexpectedMessage;

class Rendezvous {
  using End = RendezvousEnd;

 public:
  class PeerState {
   public:
    bool is_active() const { return !ends_.empty(); }
    bool has_pending() const { return !pending_.empty(); }
    bool is_busy() const { return has_pending() || !streams_.empty(); }
    bool has_own_rma() const { return how_many(End::Purpose::own_rma) != 0; }
    bool delays_fence() const { return has_own_rma() || how_many(End::Purpose::send) != 0; }
    // `has_sends` and `all_sends` leave out sends that have been abandoned.
    bool has_sends() const {
      return !all_sends([](const Request&) { return false; });
    }
    bool all_sends(bool (*predicate)(const Request&)) const;
    // Every end is a message that the peer may have no receive for yet.
    bool awaits_only_matches() const;
    // Every end is a peer's read that has been served, and that only waits to be acknowledged.
    bool has_only_served_reads() const { return std::ranges::all_of(ends_, is_served_read); }
    size_t send_count() const { return how_many(End::Purpose::send); }
    void each_request(auto visit) {
      for (End& end : ends_) visit(end.request);
    }

   private:
    friend class Rendezvous;

    size_t how_many(End::Purpose purpose) const { return counts_[static_cast<size_t>(purpose)]; }

    // Requests whose control packet found no room.
    RequestQueue pending_;
    // Sources with fragments to send.
    RequestQueue streams_;
    // Sources whose direct write a break could still undo.
    RequestQueue unacknowledged_;
    List<End, &End::in_peer> ends_;
    std::array<uint32_t, 5> counts_{};

    // The sink that keeps early fragments, which belong to the latest RTS.
    std::optional<RequestId> early_sink_;
    // Whether the peer kept the early fragments of our last RTS.
    bool takes_early_ = false;

    // Sinks that wait for the source, but could read the bytes themselves.
    List<End, &End::in_stealable> stealable_;
    ListHook in_watched_;
    bool has_data_come_ = false;
    Nanos last_data_ = 0;
  };

  // Below this, a system call or a registration costs more than any copy.
  static constexpr size_t kSmallestDirect = 4096;

  explicit Rendezvous(Protocols& protocols) : protocols_(protocols) {}

  // Must come before any noexcept call that begins a rendezvous. Throws std::bad_alloc.
  void reserve() { ids_.reserve(); }

  // `start_send` and `start_rma` begin an operation of ours. They throw std::bad_alloc, having
  // changed nothing.
  Attempt start_send(Request& request);
  Attempt start_rma(Request& request);

  // Throws std::bad_alloc, having taken nothing.
  void on_rts(Peer& peer, const Packet& packet);
  // When an RTS came: in the packet being handled, earlier on this link, or on a link that has
  // ended.
  enum class Age : uint8_t { latest, earlier, lapsed };
  static Age age_of(const UnexpectedMessage& message) noexcept;
  // Begins the sink of a matched receive.
  void receive(Request& request, const CheckedRts& rts, Age age) noexcept;

  // Begins the sink with which Linger fetches an unexpected message.
  void fetch(Request& request, const CheckedRts& rts, Age age) noexcept;
  bool is_send(const Peer& peer, RequestId id) const noexcept;
  // Whether the peer may begin another large RMA.
  bool admits_rma(const Peer& peer) const noexcept;
  // `serve_write` and `serve_read` begin our end of a peer's large RMA. With a status other than
  // ok, they only send the refusal.
  void serve_write(Request& request, const Rts& rts, const RegionSet& regions,
                   Status status) noexcept;
  void serve_read(Request& request, const Cts& cts, const RegionSet& regions, Status status,
                  bool may_be_pulled) noexcept;

  void on_read_rts(Peer& peer, const Packet& packet) noexcept;
  void on_cts(Peer& peer, const Packet& packet) noexcept;
  void on_fragment(Peer& peer, const Packet& packet) noexcept;
  void on_written(Peer& peer, const Packet& packet) noexcept;
  void on_fin(Peer& peer, const Packet& packet) noexcept;
  // Only a read on rails can end without being whole.
  void direct_finished(Request& request, bool is_whole = true) noexcept;
  static void distrust(const Request& request, size_t size) noexcept;

  // `ask_to_drop`, `let_go`, `abandon` and `on_cancel` are in rendezvous_cancel.cpp.

  // Returns false if it must be called again.
  bool ask_to_drop(End& end) noexcept;
  static LetGo let_go(End& end) noexcept;
  void abandon(End& end) noexcept;
  // Throws std::bad_alloc, having taken nothing.
  void on_cancel(Peer& peer, const Packet& packet);

  // Both return how many packets went.
  unsigned flush_pending(Peer& peer) noexcept;
  unsigned stream(Peer& peer) noexcept;
  // Reads directly what a source has stopped sending, for example because it is computing.
  void steal_stalled() noexcept;
  bool may_steal() const { return !watched_.empty(); }

  // Ends the transfers that use a region. Returns false while a device or a peer works on one of
  // them, and with `insists` cuts the link of each such transfer.
  bool revoke(const memory::Region& region, bool insists) noexcept;
  // The endpoint closes. The application's buffers are left alone, but for those of sends if
  // `spares_sends`.
  static void begin_close(Peer& peer, bool spares_sends) noexcept;
  // `link_ending`, `acknowledged` and `redo_writes` are in rendezvous_resume.cpp.

  // As in association::User.
  void link_ending(Peer& peer, bool has_broken) noexcept;
  // As in association::User.
  void acknowledged(Peer& peer) noexcept;
  // On a new link, sends in fragments each direct write that the peer has not acknowledged.
  void redo_writes(Peer& peer) noexcept;
  // Needs a halted link.
  void fail_all(Peer& peer, const Error& cause) noexcept;

 private:
  using State = RequestState;

  End& begin(Request& request, End::Role role, End::Purpose purpose) noexcept;
  End* find(const Peer& peer, RequestId id, End::Role role) const noexcept;
  void plan(End& sink, Transfer transfer, RemoteBuffer source) const noexcept;
  void note_use(const End& end) const noexcept;
  void conclude(End& end, Status status) noexcept;
  void finish(End& end) noexcept;
  void send_soon(End& end, State state) noexcept;
  void end_early(End& end, Status status) noexcept;
  bool send_control(End& end) noexcept;
  static bool send_last(End& end, Kind kind) noexcept;
  static bool send_opening(End& end, Kind kind, const void* head, size_t size) noexcept;
  static bool is_served_read(const End& end) {
    return end.is_pushed_read() && end.request.state == State::awaiting_fin;
  }
  static bool is_live_send(const End& end) {
    return end.purpose == End::Purpose::send && !end.request.is_abandoned();
  }
  void refuse(End& sink, const Rts& rts, Status status) noexcept;
  static bool suits_direct(const IoList& data, size_t size);

  void announce(End& source) noexcept;
  static bool send_rts(End& source) noexcept;
  static void send_early(End& source) noexcept;
  void push(End& source, const Cts& cts) noexcept;
  void sent_everything(End& source) noexcept;
  void sent_written(End& source) noexcept;
  void redo(End& end) noexcept;

  void begin_read(End& sink) noexcept;
  void begin_sink(End& sink, const CheckedRts& rts, Age age) noexcept;
  void collect_written(Peer& peer) noexcept;
  void ask_for(End& sink, Range range) noexcept;
  bool send_cts(End& sink) noexcept;
  void has_been_pushed(End& sink) noexcept;
  void advance(End& sink) noexcept;
  static Direct read(End& sink, Range range) noexcept;
  static bool steal(End& sink) noexcept;

  // These are in rendezvous_check.cpp.
  const End* enter_checked(End& end) noexcept;
  void take_samples(End& source, size_t size) noexcept;
  void prepare_check(End& sink) noexcept;
  static void undo_spoiling(End& sink) noexcept;
  bool passes_check(End& sink) noexcept;
  void ask_again(End& sink) noexcept;

  Protocols& protocols_;
  IdTable<End, RequestId> ids_;
  // The ends that use a region of ours.
  List<End, &End::in_served> served_;
  Index<End, &End::in_checked, KeyIn<End, std::byte*, &End::start>> checked_;
  // The peers that have stealable sinks.
  List<PeerState, &PeerState::in_watched_> watched_;
};

}  // namespace keel::proto

// Wakes the asynchronous progress of a peer that we have waited for, and that has shown no sign of
// life.
//
// The list of awaited peers also says that operations of ours are unfinished, so that our own
// progress thread takes them up if the application leaves. Peers leave the list only in `look`,
// which spares each operation the cost of removing them.
#pragma once

#include <atomic>
#include <optional>

#include "base/clock.h"
#include "base/crowding.h"
#include "base/list.h"
#include "base/wakeup_timer.h"

namespace keel::proto {

struct Peer;
class Protocols;

class Nudges {
 public:
  class PeerState {
   public:
    bool is_listed() const { return hook_.is_linked(); }

   private:
    friend class Nudges;

    ListHook hook_;
    Peer* peer_ = nullptr;
    // An operation has begun to wait for the peer since the last look.
    bool has_news_ = false;
    // An operation has been refused for lack of room since the last look.
    bool was_refused_ = false;
    uint8_t nudges_for_match_ = 0;
    // LinkActivity::heard at the last look. If it does not change, the peer is nudged at `due_`.
    std::optional<uint64_t> activity_;
    Nanos delay_ = 0;
    Nanos due_ = 0;
  };

  Nudges(Protocols& protocols, bool is_on) : protocols_(protocols), is_on_(is_on) {}

  // An operation now waits for the peer.
  void await(Peer& peer, PeerState& state) noexcept {
    if (!state.has_news_) [[unlikely]]
      note_news(peer);
  }
  // An operation that cannot be queued has found no room.
  void note_eagain(Peer& peer) noexcept;
  // As in association::User.
  void note_backlog(bool is_urgent, bool can_wait) noexcept;

  // Nudges the peers that are due. It limits its own rate, so it may be called at every poll.
  void look_if_due() noexcept {
    if (!awaited_.empty()) look(false);
  }
  // As `look_if_due`, but `insists` overrides the limit on the rate.
  void look(bool insists) noexcept;
  // How long a thread may sleep before it must call `look`.
  std::optional<Nanos> time_to_look() const noexcept;

  // Whether `time_to_look` may have become shorter since the last look.
  bool has_news() const noexcept { return has_news_; }

  // Null if there is none.
  const Peer* first_awaited() const { return awaited_.empty() ? nullptr : awaited_.front().peer_; }

  // Whether a peer is awaited, or the associations have urgent work. Needs no lock. The flag is set
  // before the wakeup timer, and sequentially consistent as WakeupTimer requires.
  bool awaits_any() const { return awaits_any_.load(); }
  // As `awaits_any`, for work that can wait for a periodic check or two.
  bool needs_checks() const { return needs_checks_.load(); }
  WakeupTimer* wakeup_timer = nullptr;
  Crowding crowding;

 private:
  [[gnu::noinline]] void note_news(Peer& peer) noexcept;
  void enlist(Peer& peer) noexcept;
  static bool is_waiting(Peer& peer) noexcept;
  bool consider(Peer& peer, Nanos time) noexcept;

  Protocols& protocols_;
  const bool is_on_;
  List<PeerState, &PeerState::hook_> awaited_;
  std::atomic<bool> awaits_any_{false};
  bool has_news_ = false;
  std::atomic<bool> needs_checks_{false};
  bool has_urgent_work_ = false;
  Nanos next_look_ = 0;
  Nanos earliest_due_ = 0;
};

}  // namespace keel::proto

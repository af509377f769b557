// Wakes the asynchronous progress of a peer that we have waited for, and that has shown no sign of
// life.
//
// The same list says that operations of ours are unfinished, so that our own thread takes them up
// if the application leaves. Peers leave the list only when it is looked at, which spares each
// operation the cost of that.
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
    // An operation has begun, or has been refused for lack of room, since the last look.
    bool has_news_ = false;
    bool was_refused_ = false;
    uint8_t nudges_for_match_ = 0;
    // The link's count at the last look. If it stays, the peer is nudged at `due_`.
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
  // One that cannot be queued has found no room.
  void note_refusal(Peer& peer) noexcept;
  // As in association::User.
  void note_backlog(bool is_urgent, bool can_wait) noexcept;

  // Nudges the peers that are due. The first may be called as often as one likes.
  void look_if_due() noexcept {
    if (!awaited_.empty()) look(false);
  }
  void look(bool insists) noexcept;
  // How long a sleeper may leave that undone.
  std::optional<Nanos> time_to_look() const noexcept;

  // Whether that time may have become shorter since the last look.
  bool has_news() const noexcept { return has_news_; }

  // Null if there is none.
  const Peer* first_awaited() const { return awaited_.empty() ? nullptr : awaited_.front().peer_; }

  // It needs no lock. The wakeup timer, if there is one, is set whenever there is more to wait for.
  bool awaits_any() const { return awaits_any_.load(); }
  // The same for work that can wait for a check or two.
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
  bool has_backlog_ = false;
  Nanos next_look_ = 0;
  Nanos earliest_due_ = 0;
};

}  // namespace keel::proto

// Transfers that outlive their link. Keys lapse with the link, and what was being read or written
// directly goes on in fragments. Fragments are replayed, so no number of breaks can starve a
// transfer.
#include "association/associations.h"
#include "proto/fast_path.h"

namespace keel::proto {

void Rendezvous::link_ending(Peer& peer, bool has_broken) noexcept {
  auto& ends = peer.rendezvous.ends_;
  for (auto each = ends.begin(); each != ends.end();) {
    End& end = *each++;
    const State state = end.request.state;
    end.partner_key = {};
    end.forget_remote();
    if (end.rkey) {
      peer.link->direct->release_rkey(std::exchange(end.rkey, {}));
      end.had_key = true;
      end.wants_key = state == State::must_send_cts && !end.request.is_abandoned();
    }
    const bool was_in_flight = std::exchange(end.is_in_flight, false);
    if (end.outcome) continue;
    if (end.early_fin) {
      conclude(end, *end.early_fin);
      finish(end);
    } else if (end.role == End::Role::sink
                   ? was_in_flight
                   : state == State::must_send_written && (has_broken || was_in_flight)) {
      redo(end);
    } else if (end.role == End::Role::source && state == State::awaiting_device) {
      sent_everything(end);
    }
  }
}

void Rendezvous::redo(End& end) noexcept {
  // Once the endpoint is closing, the application may have freed the buffer.
  if (protocols_.is_closing() && !(end.request.peer->linger.is_lingering() && is_live_send(end)))
    return end.request.unlink();
  end.digest = 0;
  if (end.role == End::Role::sink) return ask_for(end, std::exchange(end.to_read, {}));
  push(end, {*end.partner, end.pushed.start, end.pushed.end, {}});
}

// A direct write is complete only if its `written` packet is delivered on the same link.
void Rendezvous::sent_written(End& source) noexcept {
  Peer& peer = *source.request.peer;
  if (!peer.can_break || source.outcome || source.request.is_abandoned())
    return sent_everything(source);
  source.written_as = peer.replay.sent();
  enqueue(peer.rendezvous.unacknowledged_, source.request, State::awaiting_fin);
  // An RMA read gets no FIN, and must not be reported while its bytes may have to be read again.
  if (source.purpose == End::Purpose::peer_rma &&
      ((source.request.flags & FI_COMPLETION) != 0 ||
       protocols_.completions.counter_for(FI_REMOTE_READ) != nullptr))
    peer.owner->ask_for_count(peer, true);
}

void Rendezvous::acknowledged(Peer& peer) noexcept {
  RequestQueue& sources = peer.rendezvous.unacknowledged_;
  while (!sources.empty() && sources.front().rendezvous().written_as <= peer.replay.acknowledged())
    sent_everything(sources.front().rendezvous());
}

void Rendezvous::redo_writes(Peer& peer) noexcept {
  RequestQueue& sources = peer.rendezvous.unacknowledged_;
  while (!sources.empty()) redo(sources.front().rendezvous());
}

}  // namespace keel::proto

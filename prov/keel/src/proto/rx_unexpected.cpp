// Messages that come before their receives, and the calls that find them.
#include "proto/fast_path.h"

namespace keel::proto {
namespace {

using Form = UnexpectedMessage::Form;

PacketHeader first_header_of(const UnexpectedMessage& message) {
  return {static_cast<uint8_t>(Kind::message),
          static_cast<uint8_t>(message.flags),
          {},
          0,
          message.tag,
          message.cq_data};
}

}  // namespace

Rx::~Rx() {
  for (const auto& [context, message] : claimed_) store_.destroy(*message);
  for (Queues& queues : queues_) {
    KEEL_ASSERT(queues.posted.all().empty());
    queues.unexpected.each(
        [this](match::Unexpected& each) { store_.destroy(static_cast<UnexpectedMessage&>(each)); });
  }
}

UnexpectedMessage& Rx::keep(Peer& peer, const PacketHeader& header, size_t size, Form form) {
  UnexpectedMessage& message = store_.make(size);
  message.tag = header.tag;
  message.source = &peer;
  message.flags = header.flags;
  message.is_claimed = 0;
  message.seen_at = second_;
  message.cq_data = header.data;
  try {
    if (form != Form::rts) store_.make_room(message, form);
    queues_for(header.flags).unexpected.add(message);
  } catch (const std::bad_alloc&) {
    store_.destroy(message);
    throw;
  }
  message.epoch = protocols_.flow.note_unexpected(peer);
  ++peer.references;
  ++protocols_.stats.messages_unexpected;
  return message;
}

UnexpectedMessage& Rx::keep_eager(Peer& peer, const PacketHeader& header) {
  return keep(peer, header, header.length, Form::partial);
}

UnexpectedMessage& Rx::keep_rts(Peer& peer, const PacketHeader& header, const Rts& rts) {
  // The map's node is allocated first, since nothing may fail once the message is kept.
  decltype(rts_by_id_) entry{{{&peer, rts.source}, nullptr}};
  UnexpectedMessage& message = keep(peer, header, rts.size, Form::rts);
  message.kept = {rts.source, rts.buffer, peer.links_ended, header.length};
  ++peer.rx.unmatched_rts_;
  entry.begin()->second = &message;
  rts_by_id_.merge(entry);
  return message;
}

void Rx::forget_rts(const UnexpectedMessage& message, RequestId id) noexcept {
  --message.peer().rx.unmatched_rts_;
  auto entry = rts_by_id_.lower_bound({&message.peer(), id});
  while (entry->second != &message) ++entry;
  rts_by_id_.erase(entry);
}

void Rx::make_room_to_fetch(UnexpectedMessage& message) {
  // The payload replaces `kept` in the union.
  const RequestId id = message.kept.source;
  store_.make_room(message, Form::fetching);
  forget_rts(message, id);
}

UnexpectedMessage* Rx::find_rts(Peer& peer, RequestId id) noexcept {
  const auto found = rts_by_id_.find({&peer, id});
  return found != rts_by_id_.end() && found->second->is_claimed == 0 ? found->second : nullptr;
}

void Rx::drop_cancelled(UnexpectedMessage& message) noexcept {
  protocols_.flow.repay(message.peer(), CreditCost::of_rts());
  queues_for(message.flags).unexpected.remove(message);
  destroy(message);
}

void Rx::orphan_messages_of(Peer& peer) noexcept {
  each_unexpected([&](UnexpectedMessage& message) {
    if (&message.peer() != &peer || message.form == Form::whole || message.form == Form::fetched)
      return;
    if (message.form == Form::rts) forget_rts(message, message.kept.source);
    store_.free_room(message);
    message.form = Form::orphaned;
  });
}

// Makes all that `deliver` will need.
Request& Rx::receive_for(const ReceiveCall& call, const UnexpectedMessage& message) {
  if (message.form == Form::rts) protocols_.rendezvous.reserve();
  Request& receive = make_receive(call);
  describe_match(receive, message.peer(), first_header_of(message), message.size);
  return receive;
}

void Rx::take_unexpected(const ReceiveCall& call, UnexpectedMessage& message) {
  Request& receive = receive_for(call, message);
  queues_for(call).unexpected.remove(message);
  deliver(message, receive);
}

void Rx::post(const ReceiveCall& call) {
  if ((call.flags & FI_MULTI_RECV) != 0) {
    post_multi(call);
  } else if (UnexpectedMessage* message = find_message(call)) {
    return take_unexpected(call, *message);
  } else {
    enlist(call);
  }
  if (call.source != nullptr && call.source->fails_receives())
    fail_receives_from(*call.source, call.source->failure);
}

// No earlier receive matches an unexpected message, so each goes to this buffer.
void Rx::post_multi(const ReceiveCall& call) {
  enlist(call);
  auto& buffer = static_cast<Request&>(queues_for(call).posted.all().back());
  buffer.parts = buffer.entry.len = 0;
  try {
    for (bool is_posted = true; is_posted;) {
      UnexpectedMessage* message = find_message(call);
      if (message == nullptr) return;
      protocols_.rendezvous.reserve();
      Request* part = carve(buffer, message->size);
      if (part == nullptr) return;
      is_posted = buffer.state == RequestState::posted;
      describe_match(*part, message->peer(), first_header_of(*message), message->size);
      queues_for(call).unexpected.remove(*message);
      deliver(*message, *part);
    }
  } catch (const std::bad_alloc&) {
    // The buffer cannot stay posted, or later messages would overtake the one that it has not
    // taken.
    if (buffer.entry.len != 0) return release(buffer);
    unpost(buffer);
    protocols_.completions.discard(buffer);
    throw;
  }
}

void Rx::peek(const ReceiveCall& call) {
  Completions& completions = protocols_.completions;
  UnexpectedMessage* message = find_message(call);
  has_missed_peek_ = message == nullptr;
  if (message == nullptr) {
    if (call.source != nullptr && call.source->fails_receives())
      return completions.report_uncounted(miss_of(call), call.source, call.source->failure);
    if (!completions.report_miss(miss_of(call))) throw std::bad_alloc();
    return;
  }
  if ((call.flags & FI_DISCARD) != 0) {
    return take_unexpected(call, *message);
  }
  // The claim's node is allocated first, since nothing may fail once the peek is reported.
  decltype(claimed_) claim;
  if ((call.flags & FI_CLAIM) != 0) claim.emplace(call.context, message);
  completions.report_uncounted({call.context, completion_flags(call.flags, message->flags),
                                message->size, nullptr, message->cq_data, message->tag},
                               &message->peer());
  if (claim.empty()) return;
  claimed_.merge(claim);
  message->is_claimed = 1;
  queues_for(call).unexpected.remove(*message);
}

void Rx::receive_claimed(const ReceiveCall& call) {
  const auto claim = claimed_.lower_bound(call.context);
  if (claim == claimed_.end() || claim->first != call.context)
    throw Error(FI_EINVAL, "FI_CLAIM: no peek has claimed a message for this context");
  UnexpectedMessage& message = *claim->second;
  Request& receive = receive_for(call, message);
  claimed_.erase(claim);
  deliver(message, receive);
}

void Rx::deliver(UnexpectedMessage& message, Request& receive) noexcept {
  Peer& peer = message.peer();
  if (message.form == Form::orphaned) [[unlikely]] {
    protocols_.completions.fail(receive, {FI_ECONNRESET, "the message's sender has gone"});
    return destroy(message);
  }
  const bool needs_sender = message.form != Form::whole && message.form != Form::fetched;
  const bool was_eager = message.form == Form::partial || message.form == Form::whole;
  if (needs_sender && peer.failure) {
    protocols_.completions.fail(receive, peer.failure);
  } else if (message.form == Form::partial) {
    // The message's credit goes back with its last fragment.
    Eager::redirect(peer, receive, message.payload());
    protocols_.cancellations.track_begun(receive);
    return destroy(message);
  } else if (message.form == Form::fetching) {
    return protocols_.linger.hand_over(message, receive);
  } else if (message.form == Form::rts) {
    protocols_.rendezvous.receive(receive, message.rts(), Rendezvous::age_of(message));
  } else {
    place(receive.data, 0, message.payload(), message.size);
    protocols_.completions.complete(receive);
  }
  protocols_.flow.repay(peer,
                        was_eager ? CreditCost::of_eager(message.size) : CreditCost::of_rts());
  destroy(message);
}

void Rx::destroy(UnexpectedMessage& message) noexcept {
  if (message.form == Form::rts) forget_rts(message, message.kept.source);
  protocols_.flow.release(message.peer(), message.epoch);
  --message.peer().references;
  store_.destroy(message);
}

}  // namespace keel::proto

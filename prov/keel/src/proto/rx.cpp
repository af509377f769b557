// Posted receives. rx_unexpected.cpp has the messages that come first.
#include "proto/fast_path.h"

namespace keel::proto {

void Rx::describe_match(Request& receive, Peer& peer, const PacketHeader& header,
                        size_t size) noexcept {
  const size_t held =
      (receive.flags & FI_DISCARD) != 0 ? size : std::min(size, receive.data.size());
  receive.peer = &peer;
  receive.entry = {receive.entry.op_context,
                   completion_flags(receive.flags, header.flags),
                   held,
                   receive.data.front(),
                   header.data,
                   header.tag};
  receive.overflow = size - held;
  if (held < size)
    receive.extras().failure =
        Error::formatted(FI_ETRUNC, "a message of %zu bytes met a receive of %zu", size, held);
}

Request* Rx::take_receive(Peer& peer, const PacketHeader& header, size_t size, Request* found) {
  for (; found != nullptr; found = find_receive(peer, header)) {
    const bool is_plain = (found->flags & FI_MULTI_RECV) == 0;
    if (is_plain) unpost(*found);
    if (Request* receive = is_plain ? found : carve(*found, size)) {
      describe_match(*receive, peer, header, size);
      return receive;
    }
  }
  return nullptr;
}

// Takes the room for one message from an FI_MULTI_RECV buffer. If the buffer has taken others and
// has too little left, releases it and returns null, so that the message goes to the next buffer.
Request* Rx::carve(Request& buffer, size_t size) {
  const size_t room = buffer.data.size();
  // A buffer's own entry counts the messages that it has taken.
  if (size > room && buffer.entry.len != 0) {
    release(buffer);
    return nullptr;
  }
  const size_t taken = std::min(size, room);
  Request& part = make_receive({{buffer.data.front(), taken},
                                0,
                                0,
                                nullptr,
                                buffer.entry.op_context,
                                buffer.flags & ~FI_MULTI_RECV,
                                buffer.desc});
  part.extras().buffer = &buffer;
  ++buffer.parts;
  ++buffer.entry.len;
  buffer.data = {buffer.data.front() + taken, room - taken};
  if (buffer.data.size() < std::max<size_t>(min_multi_recv, 1)) release(buffer);
  return &part;
}

// If some parts are not reported yet, the last of them reports the release.
void Rx::release(Request& buffer) noexcept {
  unpost(buffer);
  if (buffer.parts != 0) return buffer.enter(RequestState::released);
  buffer.entry = {buffer.entry.op_context, FI_MULTI_RECV, 0, nullptr, 0, 0};
  buffer.peer = nullptr;
  buffer.flags |= FI_COMPLETION;
  protocols_.completions.complete(buffer);
}

// If an FI_MULTI_RECV buffer still has parts on their way, one more part is made to report the
// failure. Without memory for that part, the buffer is merely released.
void Rx::fail(Request& receive, const Error& cause) noexcept {
  Request* reported = &receive;
  uint64_t flags = completion_flags(receive.flags, 0) | (receive.flags & FI_MULTI_RECV);
  if ((flags & FI_MULTI_RECV) != 0 && receive.parts != 0) {
    try {
      reported = &protocols_.completions.make_request(receive.entry.op_context, 0);
    } catch (const std::bad_alloc&) {
      return release(receive);
    }
    reported->extras().buffer = &receive;
    ++receive.parts;
    flags &= ~FI_MULTI_RECV;
  }
  reported == &receive ? unpost(receive) : release(receive);
  reported->entry = {receive.entry.op_context, flags, 0,
                     receive.data.front(),     0,     receive.pattern.tag};
  reported->peer = cause.code() != FI_ECANCELED ? source_of(receive) : nullptr;
  protocols_.completions.fail(*reported, cause);
}

void Rx::fail_receives_from(Peer& peer, const Error& cause) noexcept {
  for (Queues& queues : queues_) {
    auto& posted = queues.posted.all();
    for (auto each = posted.begin(); each != posted.end() && peer.rx.has_directed_receives();)
      if (auto& receive = static_cast<Request&>(*each++); source_of(receive) == &peer)
        fail(receive, cause);
  }
}

void Rx::fail_receives_if(bool (*is_lost)(const Peer*), const Error& cause) noexcept {
  for (Queues& queues : queues_) {
    auto& posted = queues.posted.all();
    for (auto each = posted.begin(); each != posted.end();)
      if (auto& receive = static_cast<Request&>(*each++); is_lost(source_of(receive)))
        fail(receive, cause);
  }
}

bool Rx::is_waiting() noexcept {
  return has_missed_peek_ || !queues_[0].posted.all().empty() || !queues_[1].posted.all().empty();
}

// A receive that has waited long is near the front.
bool Rx::may_await(const Peer& peer) noexcept {
  constexpr size_t kReceivesSeen = 16;
  for (Queues& queues : queues_) {
    size_t seen = 0;
    for (const match::Posted& receive : queues.posted.all()) {
      if (source_of(receive) == nullptr) return true;
      if (++seen == kReceivesSeen) break;
    }
  }
  return has_missed_peek_ || peer.rx.has_directed_receives();
}

void Rx::note_time(Nanos time, Nanos posted) noexcept {
  second_ = second_of(time);
  for (Queues& queues : queues_) {
    auto& all = queues.posted.all();
    for (auto each = all.rbegin(); each != all.rend() && static_cast<Request&>(*each).seen_at == 0;
         ++each)
      static_cast<Request&>(*each).seen_at = second_of(posted);
  }
}

void Rx::trim() noexcept {
  for (Queues& queues : queues_) queues.posted.trim();
  // An application that still wants the message that it missed will peek again.
  has_missed_peek_ = false;
}

}  // namespace keel::proto

// An association's states, and the sending of packets that may have to be sent again.
#include "association/association.h"

#include "association/associations.h"
#include "base/assert.h"
#include "base/log.h"

namespace keel::association {
namespace {

constexpr unsigned set_of(std::initializer_list<State> states) {
  unsigned set = 0;
  for (const State state : states) set |= 1U << static_cast<unsigned>(state);
  return set;
}

struct Transition {
  State state;
  const char* name;
  unsigned predecessors;
};

constexpr Transition kTransitions[] = {
    // From `ready`, if a link that opened before the peer's hello ends with nothing outstanding.
    {State::idle, "not connected",
     set_of({State::connecting, State::ready, State::draining, State::recovering, State::lost})},
    {State::connecting, "connecting", set_of({State::idle, State::suspended})},
    {State::recovering, "recovering", set_of({State::connecting, State::ready, State::draining})},
    {State::ready, "ready", set_of({State::connecting, State::recovering})},
    {State::draining, "draining", set_of({State::ready})},
    // From `ready`, if a faster link is about to take over.
    {State::suspended, "suspended", set_of({State::draining, State::ready})},
    {State::lost, "lost", ~0U},
};
static_assert(std::size(kTransitions) == static_cast<size_t>(State::lost) + 1);

const Transition& transition_to(State state) {
  KEEL_ASSERT(kTransitions[static_cast<size_t>(state)].state == state);
  return kTransitions[static_cast<size_t>(state)];
}

}  // namespace

const char* name_of(State state) { return transition_to(state).name; }

std::string Identity::text() const {
  if (pid == 0) return {};
  return (rank >= 0 ? format("rank %d, ", rank) : "") + format("pid %d on %s", pid, host);
}

void Association::enter(State next) noexcept {
  if (next == state) return;
  log::debug([&] {
    return format("association with %s: %s -> %s", address.text().c_str(), name_of(state),
                  name_of(next));
  });
  KEEL_ASSERT((transition_to(next).predecessors & set_of({state})) != 0);
  state = next;
  detours = next == State::ready ? detours & ~kNotReady : detours | kNotReady;
}

void Association::reject(const char* what) const noexcept {
  link->abort(Error::formatted(FI_EIO, "the peer sent %s", what));
}

bool Association::send_uncounted(const PacketHeader& header, std::span<const std::byte> bytes,
                                 Urgency urgency) const noexcept {
  std::byte* payload = link->reserve(bytes.size());
  if (payload == nullptr) return false;
  if (!bytes.empty()) link->fill(payload, {bytes.data(), bytes.size()}, 0, bytes.size());
  link->commit(header, bytes.size(), urgency);
  return true;
}

Rails* Association::make_rails() noexcept {
  if (link == nullptr || link->state != Link::State::ready || !on_link().is_joined) return nullptr;
  try {
    if (!std::exchange(on_link().has_weighed_rails, true)) connection->rails = Rails::make(*this);
  } catch (const std::exception&) {
    on_link().has_weighed_rails = false;
  }
  return rails();
}

Rails* Association::rails_for(size_t size) noexcept {
  return size >= Rails::kSmallestStriped * owner->stripe_unit ? make_rails() : nullptr;
}

bool Association::grow_replay(size_t size) noexcept {
  const bool has_grown = replay.grow(owner->pool, size);
  if (!has_grown || replay.is_half_full()) owner->ask_for_count(*this);
  return has_grown;
}

// The copy is made once the packet is on its way, so the peer does not wait for it.
std::byte* Association::keep(const PacketHeader& header, size_t size) noexcept {
  PacketHeader* copy = replay.prepare(header, size);
  note_sent(has_room_for_count(header), size, link->counts().sent);
  return reinterpret_cast<std::byte*>(copy + 1);
}

std::byte* Association::reserve_with_copy(size_t size) noexcept {
  return owner->reserved = make_room(size) ? link->reserve(size) : nullptr;
}

void Association::commit_with_copy(const PacketHeader& header, size_t size,
                                   Urgency urgency) noexcept {
  link->commit(with_count(header), size, urgency);
  copy_bytes(keep(header, size), owner->reserved, size);
}

bool Association::offer_with_copy(const PacketHeader& header, const IoList& message, Range part,
                                  Urgency urgency) noexcept {
  if (!make_room(part.size()) || !link->offer(with_count(header), message, part, urgency))
    return false;
  message.copy_out(part.start, keep(header, part.size()), part.size());
  return true;
}

}  // namespace keel::association

#include "association/rail_keys.h"

#include "association/association.h"

namespace keel::association {

void RailKeys::share(uint64_t number, LocalBuffer buffer, bool may_lend) {
  if (shared_.emplace(number, Shared{buffer, may_lend}).second && !rails_.empty())
    untold_.push_back(number);
}

// If a rail still serves the buffer, the peer has left that rail, and releasing the key ends it.
void RailKeys::withdraw(uint64_t number) noexcept {
  if (shared_.erase(number) == 0) return;
  for (Served& rail : rails_)
    if (const auto node = rail.keys.extract(number); node && node.mapped())
      rail.link->direct->release_rkey(node.mapped());
}

// Empty if the rail has no key for the buffer, which the other links then carry.
RemoteBuffer RailKeys::key_for(Served& rail, uint64_t number, const Shared& shared) noexcept {
  if (rail.link->state != Link::State::ready) return {};
  try {
    const auto [place, is_new] = rail.keys.try_emplace(number);
    RemoteKey& key = place->second;
    if (is_new) key = rail.link->direct->make_rkey(shared.buffer, Access::read);
    if (is_new && key && shared.may_lend) rail.link->direct->allow_lending(key);
    return key.buffer;
  } catch (const std::bad_alloc&) {
    return {};
  }
}

bool RailKeys::tell(const Association& association) noexcept {
  for (; !untold_.empty(); untold_.pop_front()) {
    const auto shared = shared_.find(untold_.front());
    if (shared == shared_.end()) continue;
    RailKey keys[kMostRails];
    size_t count = 0;
    for (Served& rail : rails_)
      if (const RemoteBuffer buffer = key_for(rail, shared->first, shared->second))
        keys[count++] = {rail.link->rail, buffer};
    if (count != 0 && !association.send_uncounted(control_header(Control::rail_keys, shared->first),
                                                  std::as_bytes(std::span(keys, count))))
      return false;
  }
  return true;
}

// The peer numbers its rails in turn, so an old rail with the new one's number is dead.
void RailKeys::adopt(Link& link) noexcept {
  const auto old = std::ranges::find_if(
      rails_, [&](const Served& each) { return each.link->rail == link.rail; });
  if (old != rails_.end()) close(*old->link);
  spare_.front().link = &link;
  rails_.splice(rails_.end(), spare_);
}

void RailKeys::renew() noexcept {
  untold_.clear();
  try {
    for (const auto& [number, shared] : shared_) untold_.push_back(number);
  } catch (const std::bad_alloc&) {
    // The rail joins in with later transfers.
  }
}

bool RailKeys::close(const Link& link) noexcept {
  const auto rail = std::ranges::find(rails_, &link, &Served::link);
  if (rail == rails_.end()) return false;
  rail->link->discard();
  for (const auto& [number, key] : rail->keys)
    if (key) rail->link->direct->release_rkey(key);
  rails_.erase(rail);
  return true;
}

void RailKeys::close_all() noexcept {
  while (!rails_.empty()) close(*rails_.front().link);
}

}  // namespace keel::association

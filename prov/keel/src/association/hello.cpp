// Joining a link to its association. The two hellos say whether both sides mean the same
// association, and how far each has got. Each side then sends again what the other lacks.
#include <atomic>

#include "association/associations.h"
#include "association/outage_report.h"
#include "base/hash.h"
#include "base/log.h"

namespace keel::association {

std::optional<Hello> Hello::parse(std::span<const std::byte> bytes) noexcept {
  Hello hello;
  if (bytes.size() != sizeof hello) return {};
  std::memcpy(&hello, bytes.data(), sizeof hello);
  if (hello.id == 0 || hello.packet_limit < kSmallestPacketLimit ||
      hello.packet_limit > kLargestPacketLimit || hello.generation == 0 ||
      (hello.known_id == 0 && (hello.delivered | hello.sent) != 0))
    return {};
  make_printable(hello.host);
  return hello;
}

// A packet that is sent now may be sent again on a link of any other transport.
uint32_t Associations::packet_limit_for(const Association& association) const noexcept {
  const Link& link = *association.link;
  uint32_t limit = association.has_begun() ? association.packet_limit : link.caps.packet_limit;
  for (const TransportSlot& slot : transports)
    if (link.caps.can_break && slot.transport && slot.transport->can_break() &&
        (slot.transport->obstacle(link.remote).empty() || slot.transport->takes_introductions()))
      limit = std::min(limit, slot.transport->replay_limit());
  return limit;
}

// Returns false if the link has no room.
bool Associations::send_hello(Association& association) noexcept {
  OnLink& on_link = association.on_link();
  on_link.own_flags = (is_clean(association) ? kClean : 0) |
                      (upgrades_.can_introduce(association) ? kIntroduces : 0);
  for (const TransportSlot& slot : transports)
    if (slot.transport && !slot.transport->expected_silence(association.link->remote).empty())
      on_link.own_flags |= kExpectsSilence;
  Hello hello{association.own_id,
              association.peer_id,
              association.delivered,
              association.replay.sent(),
              packet_limit_for(association),
              whoami_.pid,
              whoami_.rank ? static_cast<int32_t>(*whoami_.rank) : -1,
              association.history.generation,
              on_link.own_flags,
              self.ticket_for(association.link->remote.id),
              association.served};
  for (const TransportSlot& slot : transports)
    if (slot.transport && slot.transport->spare_ip() != Ip())
      hello.spare_ip = slot.transport->spare_ip();
  std::copy_n(whoami_.host, hello.host.size() - 1, hello.host.begin());
  hello.settings = shared_settings_;
  on_link.has_sent_hello =
      association.send_uncounted(control_header(Control::hello), object_bytes(hello));
  if (on_link.has_sent_hello) association.on_link().told = association.delivered;
  return on_link.has_sent_hello;
}

void Associations::reset_counts(Association& association) noexcept {
  association.replay.reset(pool);
  association.peer_id = association.delivered = 0;
  association.carried_by.reset();
  user.begin_afresh(association);
}

// A server's clients may state any number of names.
const char* Associations::keep_host_name(std::string_view name) {
  constexpr size_t kMostNames = 1 << 16;
  if (const auto known = host_names_.find(name); known != host_names_.end()) return known->c_str();
  return host_names_.size() < kMostNames ? host_names_.emplace(name).first->c_str()
                                         : "another host";
}

// Tells our transports that the peer expects silence, which also explains why it came by a later
// transport.
void Associations::note_peers_silence(Association& association) noexcept {
  Link& link = *association.link;
  for (size_t slot = 0; slot < transports.size(); ++slot) {
    Transport* transport = transports[slot].transport.get();
    if (transport == nullptr) continue;
    transport->note_peers_silence();
    const std::string_view reason = transport->expected_silence(link.remote);
    try {
      if (slot < association.transport && link.why_chosen.find(reason) == std::string::npos)
        add_reason(link.why_chosen, reason);
    } catch (const std::bad_alloc&) {
      // The link works without its explanation.
    }
  }
}

void Associations::on_hello(Association& association, const Packet& packet) {
  OnLink& on_link = association.on_link();
  Link& link = *association.link;
  std::optional<Hello> hello = Hello::parse({packet.payload, packet.size});
  if (!hello || on_link.is_joined)
    return association.reject("a hello that is malformed or out of turn");
  association.identity = {keep_host_name(hello->host.data()), hello->pid, hello->rank};
  // Only ranks belong to one job, and the shared settings mean nothing within a node.
  if (link.caps.can_break && whoami_.rank && hello->rank >= 0 && !self.has(Address::kNamed))
    shared_settings_.compare(hello->settings, [&] { return user.describe(association); });

  if (association.has_begun() && hello->id != association.peer_id) {
    if (on_link.has_sent_hello ? (on_link.own_flags & kClean) == 0 : !is_clean(association))
      return link.abort(
          {FI_ECONNRESET,
           "the peer has forgotten what was under way, as it does after FI_KEEL_PEER_TIMEOUT"});
    reset_counts(association);
    on_link.told = 0;
  }
  if (hello->known_id != 0 && hello->known_id != association.own_id) {
    // Our hello shows the peer that we have forgotten. It then gives us up, unless it is clean.
    if ((hello->flags & kClean) == 0) return;
    hello->delivered = hello->sent = 0;
  }
  if (!association.has_begun()) {
    association.packet_limit = std::min(hello->packet_limit, packet_limit_for(association));
    association.can_break = link.caps.can_break;
  }
  if (association.can_break != link.caps.can_break ||
      association.packet_limit > link.caps.packet_limit || hello->sent < association.delivered ||
      hello->sent - association.delivered > Replay::kMostPackets)
    return association.reject("a hello that does not fit the association");
  on_link.resent = std::min(hello->delivered, association.replay.sent());
  if (!take_count(association, hello->delivered)) return;

  association.peer_id = hello->id;
  if (!association.address.has_secret()) association.address.secret = hello->ticket;
  link.caps.packet_limit = association.packet_limit;
  on_link.replayed = hello->sent;
  on_link.peer_flags = hello->flags;
  on_link.peer_generation = hello->generation;
  on_link.is_joined = true;
  association.history.spare_ip = hello->spare_ip;
  if ((hello->flags & kExpectsSilence) != 0) note_peers_silence(association);
  user.resuming(association, hello->served);
  upgrades_.joined(association);
  if (unsigned work = 0; advance(association, work)) user.advance_soon(association);
}

// Returns whether every packet that the peer lacks has been sent.
bool Associations::resend(Association& association, unsigned& work) noexcept {
  OnLink& on_link = association.on_link();
  association.replay.resend(on_link.resent, [&](Packet packet, bool is_last) {
    Association::strip_count(packet.header);
    if (!association.send_uncounted(packet.header, {packet.payload, packet.size},
                                    is_last ? Urgency::confirm : Urgency::normal))
      return false;
    on_link.last_packet = association.link->counts().sent;
    ++stats.packets_replayed;
    ++work;
    return true;
  });
  return on_link.resent == association.replay.sent();
}

void Associations::open(Association& association) noexcept {
  association.enter(State::ready);
  association.proven |= 1U << association.transport;
  // A service that has been there once is not waited for again.
  association.search().service_deadline = 0;
  association.connection->in_watched.unlink();
  if (association.link->caps.can_suspend) budget_.opened(association);
  if (!association.replay.empty()) {
    watch(association);
    ask_for_count(association);
  }
  user.opened(association);

  const std::optional<uint8_t> before =
      std::exchange(association.carried_by, association.transport);
  const char* title = transports[association.transport].driver->title();
  if (before && before != association.transport) {
    ++stats.path_changes;
    tell_of(News::path_change, [&] {
      return format("traffic with %s has moved from %s to %s: %s",
                    user.describe(association).c_str(), transports[*before].driver->title(), title,
                    association.link->describe().reason.c_str());
    });
  }
  if (association.replay.empty()) end_outage(association);

  // A device that goes unused makes a job many times slower, so the user hears of it, once.
  static std::atomic<bool> has_told{false};
  for (const TransportSlot& slot : std::span(transports).first(before ? 0 : association.transport))
    if (slot.driver->has_device() && !has_told.exchange(true))
      log::tell_user(Error::formatted(FI_EOTHER, "falling back from %s to %s, which is slower: %s",
                                      slot.driver->title(), title,
                                      association.link->why_chosen.c_str())
                         .what());
}

}  // namespace keel::association

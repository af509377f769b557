// Which path leads to a peer, and what happens when it ends.
#include "base/hash.h"
#include "base/log.h"
#include "proto/engine.h"

namespace keel::proto {
namespace {

// A client may start before its server.
constexpr Nanos kServicePatience = 10 * kSecond;
constexpr Nanos kServiceRetryInterval = 20 * kMillisecond;
constexpr uint16_t kFirstDynamicPort = 49152;
constexpr int kPortTries = 64;

}  // namespace

void Engine::listen(std::optional<uint16_t> service) {
  const bool uses_shm = resources_.settings.use_shm;
  for (int tries = 1;; ++tries) {
    self_.port =
        service == 0 ? static_cast<uint16_t>(random_id() | kFirstDynamicPort) : service.value_or(0);
    try {
      if (resources_.device) verbs_.emplace(context_, *resources_.device, self_.port);
      if (service && uses_shm) shm_.listen_as_service(self_.port);
      break;
    } catch (const Error& error) {
      if (error.code() != FI_EADDRINUSE || service != 0 || tries == kPortTries) throw;
    }
  }
  if (verbs_) {
    self_.port = verbs_->port();
    self_.ip = resources_.device->port().ip;
  }
  self_.flags = static_cast<uint8_t>(
      (uses_shm ? Address::kShm : 0) | (verbs_ ? Address::kVerbs : 0) |
      (service ? Address::kNamed : 0) | (auth_key_.present() ? Address::kKeyed : 0));
}

Link& Engine::open_link(const Address& peer) {
  if (peer.id == self_.id) return shm_.connect(self_);
  if (peer.id != 0 && peer.has(Address::kKeyed) != auth_key_.present())
    throw Error(FI_EKEYREJECTED, "only one of the two endpoints has an auth_key");

  Error no_shm(FI_EHOSTUNREACH, peer.node != self_.node     ? "the peer is on another node"
                                : !self_.has(Address::kShm) ? "FI_KEEL_TRANSPORTS excludes shm"
                                : !peer.has(Address::kShm)
                                    ? "the peer's FI_KEEL_TRANSPORTS excludes shm"
                                    : "");
  if (no_shm.text().empty()) {
    try {
      return shm_.connect(peer);
    } catch (const Error& error) {
      // For any other cause the peer would still choose shared memory, and we must agree.
      if (error.code() != FI_ECONNREFUSED && error.code() != FI_EACCES) throw;
      no_shm = error;
      // A peer that has closed may have left us messages.
      shm_.service();
      if (Link* left_behind = link_to(peer)) return *left_behind;
    }
  }
  if (!verbs_ || !peer.has(Address::kVerbs))
    throw Error(no_shm.code(), no_shm.text() + ", and " +
                                   (verbs_ ? "the peer has no RDMA device" : resources_.no_device));
  Link& link = verbs_->connect(peer);
  link.why_not_local = no_shm.text();
  return link;
}

void Engine::connect(Peer& peer) {
  if (peer.channel || peer.failure || coarse_now() < peer.next_try) return;
  if (peer.last_try == 0) peer.last_try = coarse_now() + kServicePatience;
  if (self_.has(Address::kNamed) && peer.address.id == 0 &&
      peer.address.service_key() == self_.service_key())
    protocols_.peers.of(self_);
  try {
    attach(peer, open_link(peer.address));
  } catch (const Error& error) {
    lose(peer, error);
  }
}

void Engine::attach(Peer& peer, Link& link) {
  link.owner = &peer;
  peer.channel = Channel(link);
}

void Engine::lose(Peer& peer, const Error& cause) {
  if (peer.address.id == 0 && cause.code() == FI_ECONNREFUSED && coarse_now() < peer.last_try) {
    peer.channel = {};
    peer.next_try = coarse_now() + kServiceRetryInterval;
    return;
  }
  ++resources_.stats.peers_lost;
  // An idle peer that leaves is the normal end of a job.
  const bool matters = peer.is_awaited() || !peer.channel;
  (matters ? log::warn : log::info)(protocols_.peers.describe(peer) + ": " + cause.text());
  protocols_.give_up(peer, cause);
}

Link* Engine::link_to(const Address& remote) {
  const Channel channel = protocols_.peers.of(remote).channel;
  return channel ? &channel.link() : nullptr;
}

bool Engine::adopt(Link& link) {
  Peer& peer = protocols_.peers.of(link.remote);
  if (peer.failure) return false;
  attach(peer, link);
  if (link.kind == Link::Kind::verbs)
    link.why_not_local = link.remote.node != self_.node ? "the peer is on another node"
                         : !self_.has(Address::kShm)    ? "FI_KEEL_TRANSPORTS excludes shm"
                                                        : "the peer could not use shared memory";
  return true;
}

void Engine::identified(Link& link) {
  protocols_.peers.identify(*static_cast<Peer*>(link.owner), link.remote);
}

void Engine::link_down(Link& link) { lose(*static_cast<Peer*>(link.owner), link.failure); }

}  // namespace keel::proto

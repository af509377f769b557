// A link is ready only once a full packet has crossed it each way. A connection manager's messages
// are small, and pass a switch whose MTU is lower than the ports'.
//
// Each end's first send is the test. It takes no credit, and wakes the other end's thread.
#include "base/log.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

// This many links get their queue pairs for RMA as soon as they are up, and so never need the
// peer's process for RMA. The others get them at first use, which keeps a large job from tripling
// its queue pairs.
constexpr size_t kMostEarlyChannels = 16;

}  // namespace

// The accepting side must know that the requester can receive.
void Link::test_path() noexcept {
  if (state != State::connecting || phase_ != Phase::accepted) return;
  transition_hook_.unlink();
  deadline_ = 0;
  phase_ = Phase::testing;
  is_receiving = true;
  WorkRequest request;
  request.work.opcode = IBV_WR_SEND;
  request.work.send_flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
  request.piece = transport_.queues_->test_packet();
  post(request);
  transport_.flush_batch();
}

// Returns whether the receive is the peer's test. Any later receive shows that the peer is ready.
bool Transport::takes_test(Link& link, const ibv_wc& completion) {
  if (std::exchange(link.has_had_test_, true)) return established(link), false;
  link.inbox_->recycle(*Inbox::take(completion, link.inbox_->owner_tag(completion.qp_num)), false);
  // The test can overtake the last message of the handshake.
  if (link.id_ && link.phase_ == Link::Phase::accepted)
    rdma_notify(link.id_.get(), IBV_EVENT_COMM_EST);
  link.test_path();
  if (link.confirmed_ != 0) established(link);
  return true;
}

void Transport::established(Link& link) {
  if (link.state != Link::State::connecting) return;
  link.phase_ = Link::Phase::established;
  link.state = Link::State::ready;
  --budget_.quota.connecting;
  has_news_ = true;
  if (link.remote.ip != device_.port().ip) silences_.note_answer(link.remote.ip);
  // The request goes before any packet, so a peer that has had a packet from us has also opened its
  // end of the channel.
  if (link.device_rma != nullptr && early_channels_ < kMostEarlyChannels && budget_.has_plenty()) {
    if (RmaChannel* channel = link.rma_channel()) {
      ++early_channels_;
      channel->is_early = true;
      channel->open();
    }
  }
  context_.owner.link_ready(link);
  if (link.rail != 0) return;
  ++context_.stats.peers_connected;
  log::info([&] { return "peer " + link.remote.text() + ": verbs: " + link.reason(); });
}

Error Transport::failed_test() const {
  return Error::formatted(FI_EHOSTUNREACH,
                          "no packet of %u bytes has crossed each way between %s and the peer; see "
                          "whether a switch has a lower MTU, or the two are on different fabrics",
                          device_.port().mtu, device_.port().device.c_str());
}

// Without a connection manager, a process that has ended is silent too.
void Transport::note_silence(const Link& link) const noexcept {
  if (!link.infos_ && !role_.is_spare && link.remote.ip != device_.port().ip)
    silences_.note_silence(link.remote.ip);
}

std::string_view Transport::expected_silence(const Address& peer) const noexcept {
  return channel_ && !role_.is_spare ? silences_.expected_silence(peer.ip) : "";
}

void Transport::note_peers_silence() noexcept { silences_.note_peers_silence(); }

}  // namespace keel::verbs

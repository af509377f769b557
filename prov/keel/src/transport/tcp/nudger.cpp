#include "transport/tcp/nudger.h"

namespace keel::tcp {
namespace {

// The limit in each direction. Each channel holds a descriptor.
constexpr size_t kMostChannels = 16;
// The kernel ends a connection whose bytes go unanswered for this long.
constexpr Nanos kAnswerPatience = kSecond;
// No handshake begins with this byte.
constexpr char kNudgeByte = 0;

}  // namespace

bool Nudger::nudge(const Ip& ip, uint16_t port, bool expects_more) noexcept {
  const auto known = std::ranges::find_if(
      outgoing_, [&](const Channel& each) { return each.port == port && each.ip == ip; });
  if (known != outgoing_.end()) {
    outgoing_.splice(outgoing_.end(), outgoing_, known);
    known->stays = true;
    if (known->ring()) return true;
    outgoing_.pop_back();
  }
  if (outgoing_.size() == kMostChannels) {
    if (outgoing_.front().socket->watches_output()) return false;
    outgoing_.pop_front();
  }
  try {
    std::list<Channel> fresh;
    Channel& channel = fresh.emplace_back(*this, ip, port);
    channel.stays = expects_more;
    channel.socket =
        std::make_unique<Socket>(sockets_, Socket::connect(ip, port, kAnswerPatience), channel);
    channel.socket->reset_on_close();
    ++context_.stats.tcp_nudge_connects;
    // On a short path it has connected by now.
    if (channel.ring()) outgoing_.splice(outgoing_.end(), fresh);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// The peer's kernel holds a connection back until it has brought a byte.
bool Nudger::is_nudge(const UniqueFd& stream) noexcept {
  char first = 1;
  return recv(stream.get(), &first, 1, MSG_PEEK) == 1 && first == kNudgeByte;
}

void Nudger::adopt(UniqueFd stream) {
  std::list<Channel> fresh;
  Channel& channel = fresh.emplace_back(*this, Ip(), 0);
  channel.socket = std::make_unique<Socket>(sockets_, std::move(stream), channel);
  channel.socket->reset_on_close();
  if (!channel.receive()) return;
  context_.urgent_events.add(channel.socket->fd());
  channel.stays = true;
  if (incoming_.size() == kMostChannels) incoming_.pop_front();
  incoming_.splice(incoming_.end(), fresh);
}

bool Nudger::give_way() noexcept {
  std::list<Channel>& channels = incoming_.empty() ? outgoing_ : incoming_;
  if (channels.empty()) return false;
  channels.pop_front();
  return true;
}

void Nudger::close_idle() noexcept {
  const Nanos oldest = context_.clock.coarse_now() - kIdleTime;
  for (std::list<Channel>* channels : {&outgoing_, &incoming_})
    channels->remove_if([&](const Channel& each) { return each.used_at < oldest; });
}

void Nudger::close(const Channel& channel) noexcept {
  (channel.is_incoming() ? incoming_ : outgoing_).remove_if([&](const Channel& each) {
    return &each == &channel;
  });
}

Nudger::Channel::~Channel() {
  if (is_incoming() && stays) nudger.context_.urgent_events.remove(socket->fd());
}

// A link finds out for itself if the peer has gone.
bool Nudger::Channel::ring() noexcept {
  char byte = kNudgeByte;
  const Moved moved = socket->send(&byte, 1);
  socket->watch_output(moved.bytes == 0);
  used_at = nudger.context_.clock.coarse_now();
  return moved.error == 0 && (stays || moved.bytes == 0);
}

// Whoever sends more than nudges is cut off.
bool Nudger::Channel::receive() noexcept {
  char bytes[64];
  iovec piece{bytes, sizeof bytes};
  const Moved moved = socket->receive({&piece, 1});
  used_at = nudger.context_.clock.coarse_now();
  return moved.error == 0 && moved.bytes != sizeof bytes &&
         std::count(bytes, bytes + moved.bytes, kNudgeByte) == static_cast<ssize_t>(moved.bytes);
}

// An outgoing channel becomes readable only when the connection ends.
unsigned Nudger::Channel::on_ready(uint32_t events) noexcept {
  if (!(is_incoming() ? receive() : events == EPOLLOUT && ring())) nudger.close(*this);
  return 0;
}

}  // namespace keel::tcp

// An endpoint's links to the peers on its node.
#pragma once

#include <optional>
#include <vector>

#include "transport/shm/link.h"

namespace keel::shm {

class Transport {
 public:
  // Without FI_KEEL_TRANSPORTS=shm it listens nowhere and serves only sends to self.
  explicit Transport(const TransportContext& context);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  void listen_as_service(uint16_t port) { bootstrap_->listen_as_service(port); }
  // Throws if shared memory cannot reach the peer.
  Link& connect(const Address& peer);

  // Hands each packet that has arrived to `handler(link, packet)`, and returns how many. After
  // a wait, the first packet is probably the awaited one, and looking for a second would delay
  // it by a cache miss.
  template <class Handler>
  unsigned poll(Handler handler, bool has_waited) {
    if (doorbell_->bits.load(std::memory_order_relaxed) != 0) [[unlikely]]
      answer_doorbell();
    unsigned packets = 0;
    for (Link* link : polled_)
      if (link->in_.has_packet()) packets += drain(*link, handler, has_waited ? 1 : kDrainBudget);
    if (!closing_.empty()) [[unlikely]]
      packets += reap();
    return packets;
  }

  // Handles what the endpoint's descriptors have to say.
  void service();
  // Once per clock tick: retries handshakes, and stops polling quiet rings.
  void tick();
  // Notices, within about half a second, that the peer has gone.
  void probe(Link& link, Nanos time);

  // Asks peers to wake us; then `can_sleep` says whether one got in first.
  void request_wakeups();
  bool can_sleep();
  bool has_packets() const;
  // Whether `tick` has work that no descriptor will announce.
  bool needs_ticks() const { return !connecting_.empty() || !calls_.empty(); }

 private:
  friend class Link;
  static constexpr size_t kDoorbellBits = 64;
  // In packets, with each KiB counting as one more, so that a busy peer cannot starve the rest.
  static constexpr size_t kDrainBudget = 64;

  template <class Handler>
  [[gnu::noinline, gnu::flatten]] unsigned drain(Link& link, Handler handler, size_t budget) {
    unsigned packets = 0;
    for (size_t spent = 0; !link.aborted_;) {
      Packet packet;
      BulkNote note;
      if (!link.in_.take(packet, note)) [[unlikely]] {
        link.reject_packet();
        break;
      }
      if (note.write_time != 0) [[unlikely]]
        link.timer_.time(link.in_, Packet(packet), BulkNote(note));
      link.in_.prefetch();
      spent += 1 + packet.size / 1024;
      ++packets;
      handler(link, packet);
      link.in_.release();
      if (spent >= budget || !link.in_.has_packet()) break;
    }
    if (link.watch_ != Link::Attention::busy) [[unlikely]]
      start_polling(link);
    if (link.in_.segment()->wants_space.load(std::memory_order_relaxed) != 0) [[unlikely]]
      announce_space(link);
    return packets;
  }

  Link& new_link(const Address& peer);
  static void stop_reading(Link& link);
  void destroy(Link& link);
  void close(Link& link, Error cause);
  unsigned reap();

  void start_polling(Link& link);
  static void ask_for_attention(Link& link);
  void answer_doorbell();
  static void announce_space(Link& link);
  void wake(const Link& link) const;

  Hello own_hello(uint64_t to) const;
  Link& connect_to_self();
  void send_own_hello(Link& link);
  void retry_hello(Link& link);
  void await_answer(Link& link);
  void hang_up(Link& link);
  // Returns whether there were new calls.
  bool answer_calls();
  bool take_call(Call& call);
  void admit(const Call& call, const Greeting& greeting);
  void attach_inbound(Link& link, const Hello& hello, pid_t pid);

  Doorbell* doorbell_ = nullptr;
  std::vector<Link*> polled_;
  List<Link, &Link::unsettled_> closing_;
  List<Link, &Link::unsettled_> connecting_;

  const TransportContext context_;
  // Owns every link.
  List<Link, &Link::by_bit_> links_[kDoorbellBits];
  uint8_t next_bit_ = 0;
  UniqueFd segment_file_;
  Mapping segment_memory_;
  BounceBuffer bounce_;
  std::optional<Bootstrap> bootstrap_;
  // Answered, but their hello has not been read.
  std::vector<Call> calls_;
  size_t awaited_answers_ = 0;
  const ProcessFacts facts_;
  // Peers read it through the kernel, which the compiler cannot see.
  std::atomic<uint64_t> token_;
};

}  // namespace keel::shm

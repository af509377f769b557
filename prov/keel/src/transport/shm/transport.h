// An endpoint's links to the peers on its node.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "transport/shm/link.h"

namespace keel::shm {

class Transport final : public keel::Transport {
 public:
  // Unless FI_KEEL_TRANSPORTS has shm, it listens nowhere and serves only sends to self.
  explicit Transport(const TransportContext& context);
  ~Transport() override;

  std::string_view obstacle(const Address& peer) const noexcept override;
  keel::Link& connect(const Address& peer, const LinkHistory& history) override;

  // For the worker to inline. `sink` has `deliver(link, packet)`. With kTakesRuns it also has
  // `receive_small(link, packets)`, which is offered the small packets first.
  // After a wait, the first packet is probably the awaited one, and looking for a second would
  // delay it by a cache miss.
  template <class Sink>
  unsigned poll(Sink& sink, bool has_waited) noexcept {
    if (doorbell_->bits.load(std::memory_order_relaxed) != 0) [[unlikely]]
      answer_doorbell();
    unsigned packets = 0;
    for (Link* link : polled_)
      if (link->in_.has_packet()) packets += drain(*link, sink, has_waited ? 1 : kDrainBudget);
    if (!closing_.empty()) [[unlikely]]
      packets += reap();
    return packets;
  }
  unsigned poll() noexcept override;
  // Whether no ring has a packet. It does not see links that are closing.
  bool looks_idle() noexcept override {
    if (doorbell_->bits.load(std::memory_order_relaxed) != 0) return false;
    // NOLINTNEXTLINE(readability-use-anyofallof): none_of unrolls, and there is often one link.
    for (const Link* link : polled_)
      if (link->in_.has_packet()) return false;
    return true;
  }
  bool has_closing_links() const noexcept { return !closing_.empty(); }
  void handle_events() noexcept override;
  // Retries handshakes, and stops polling quiet rings.
  void tick() noexcept override;
  bool needs_ticks() const noexcept override {
    return !connecting_.empty() || !pending_.empty() || owes_wakeups_ || asked_at_;
  }

  void request_wakeups() noexcept override;
  bool can_sleep() noexcept override;
  bool has_packets() const noexcept override;
  bool describe_copy(size_t size, fi_keel_copy_choice& choice) const noexcept override;

 private:
  friend class Link;
  static constexpr size_t kDoorbellBits = 64;
  // In packets, with each KiB counting as one more, so that a busy peer cannot starve the rest.
  static constexpr uint32_t kDrainBudget = 64;

  template <class Sink>
  [[gnu::noinline, gnu::flatten]] static unsigned deliver_any(Link& link, Sink& sink,
                                                              size_t budget) noexcept {
    unsigned packets = 0;
    for (size_t spent = 0; spent < budget && !link.is_aborted && link.in_.has_packet(); ++packets) {
      Packet packet;
      BulkNote note;
      if (!link.in_.take(packet, note)) [[unlikely]] {
        link.reject_packet();
        break;
      }
      const std::byte* room = packet.payload;
      if (note.offered != 0) [[unlikely]] {
        if (!link.fetch(packet, note.offered)) {
          link.in_.put_back(packet.size, note.staging);
          break;
        }
      } else if (note.write_time != 0) [[unlikely]] {
        link.time_packet(packet, note);
      }
      link.in_.prefetch();
      if (!sink.deliver(link, packet)) [[unlikely]] {
        Link::keep_fetched(packet, room);
        link.in_.put_back(packet.size, note.staging);
        break;
      }
      // The writer may be waiting for these bytes, whereas slots can go back together.
      if (packet.size >= kSmallestBulk) link.in_.release();
      spent += 1 + packet.size / 1024;
    }
    return packets;
  }

  template <class Sink>
  [[gnu::noinline, gnu::flatten]] unsigned drain(Link& link, Sink& sink, uint32_t budget) noexcept {
    unsigned packets = 0;
    link.in_.prefetch_payload();
    if constexpr (requires { Sink::kTakesRuns; }) {
      if (!link.is_aborted)
        packets = sink.receive_small(link, [&](uint32_t most, auto take) {
          return link.in_.take_small(std::min(most, budget), take);
        });
    }
    if (packets < budget && link.in_.has_packet())
      packets += deliver_any(link, sink, budget - packets);
    if (packets != 0) link.in_.release();
    if (link.watch_ != Link::PollState::busy) [[unlikely]]
      start_polling(link);
    if (link.in_.segment()->wants_space.load(std::memory_order_relaxed) != 0) [[unlikely]]
      signal_space(link);
    return packets;
  }

  Link& new_link(const Address& peer);
  void destroy(Link& link) noexcept;
  void close(Link& link, Error cause) noexcept;
  unsigned reap() noexcept;
  template <class Visitor>
  void each_link(Visitor visit) {
    for (auto& links : links_)
      for (Link& link : links) visit(link);
  }

  void start_polling(Link& link) noexcept;
  static void ask_for_attention(Link& link) noexcept;
  void answer_doorbell() noexcept;
  static void signal_space(Link& link) noexcept;
  void wake(Link& link) noexcept;

  Hello own_hello(uint64_t to) const;
  ProofKey key_for_connecting(const Link& link) const;
  ProofKey key_for_accepting(Credential credential, uint64_t initiator_id) const;
  Link& connect_to_self();
  bool needs_answer(const Link& link) const;
  void begin_handshake(Link& link);
  void send_own_challenge(Link& link, UniqueFd socket);
  void send_own_hello(Link& link, Pending pending);
  void prepare_to_wait(const UniqueFd& socket, size_t spares) const;
  void make_ready(Link& link) const noexcept;
  void try_hello(Link& link, Pending proven = {});
  void retry_hello(Link& link, Pending proven = {}) noexcept;
  Error hello_shortage() const noexcept;
  void await_answer(Link& link) noexcept;
  void take_proof(Link& link, const Answer& answer) noexcept;
  UniqueFd drop(Link& link) noexcept;

  void accept_pending() noexcept;
  bool take_pending(Pending& pending);
  bool answer_challenge(Pending& pending, const Challenge& challenge) const;
  void authenticate(const Pending& pending, const Greeting& greeting) const;
  bool admit(const Pending& pending, const Greeting& greeting);
  Link* link_for(const Pending& pending, const Hello& hello);
  void attach_inbound(Link& link, const Hello& hello, pid_t pid) noexcept;

  Doorbell* doorbell_ = nullptr;
  // The links whose rings are polled. Its capacity covers every link, so adding one never
  // allocates.
  std::vector<Link*> polled_;
  List<Link, &Link::transition_hook_> closing_;
  List<Link, &Link::transition_hook_> connecting_;

  const TransportContext context_;
  // Owns every link.
  List<Link, &Link::by_bit_> links_[kDoorbellBits];
  size_t link_count_ = 0;
  uint8_t next_bit_ = 0;
  bool owes_wakeups_ = false;
  // When we last asked a peer for a wake-up. The peer may have missed the request, so this stays
  // set until we have checked the rings again.
  std::optional<Nanos> asked_at_;
  UniqueFd segment_file_;
  Mapping segment_memory_;
  // Set only if other users may get the segment. The bounce buffer is then in this file, which only
  // our own user gets.
  UniqueFd bounce_file_;
  Mapping bounce_memory_;
  BounceBuffer bounce_;
  CopyChooser chooser_;
  Repeats repeats_;

  std::optional<Bootstrap> bootstrap_;
  UniqueFd service_;
  // Accepted, but their hello has not been taken.
  std::list<Pending> pending_;
  // What keeps a connection waiting, if anything.
  Error accept_shortage_;
  size_t awaited_answers_ = 0;
  // The shortage that has kept every hello from being sent since `short_since_`.
  Error hello_shortage_;
  Nanos short_since_ = 0;
  // A hello has met a shortage, so no other is tried before the next tick.
  bool skips_hellos_ = false;
  const ProcessFacts facts_;
  // Atomic because peers read the token through the kernel, which the compiler cannot see.
  std::atomic<uint64_t> token_;
  // The payload of the offer that is being delivered.
  alignas(kLine) std::byte fetched_[kPacketLimit];
};

}  // namespace keel::shm

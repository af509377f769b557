#include "prov/keel/test/sim/network.h"

#include <list>

#include "proto/request.h"
#include "prov/keel/test/sim/heap.h"

namespace keel::sim {

static void move_bytes(Access access, std::byte* local, std::byte* remote, size_t size) {
  access == Access::read ? std::memcpy(local, remote, size) : std::memcpy(remote, local, size);
}

// One direction of a connection. Its writer makes it, and hands it to its reader as a hello.
struct Pipe {
  struct Item {
    PacketHeader header{};
    std::vector<std::byte> payload;
    // For a device's read or write, which is ordered with the packets.
    void* request = nullptr;
    Access access = Access::read;
    std::byte* local = nullptr;
    size_t size = 0;
    RemoteBuffer remote;
    // For a packet: the key that it gives back.
    uint64_t returned_key = 0;
  };

  bool can_carry() const { return !is_broken && !is_stalled && !travelling.empty(); }

  Address from;
  uint64_t to = 0;
  std::deque<Item> travelling;
  std::deque<Item> arrived;
  std::vector<void*> finished;
  uint64_t sent = 0;
  uint64_t confirmed = 0;
  // Nothing more will travel.
  bool is_broken = false;
  bool has_reader_gone = false;
  bool is_closed_in_order = false;
  unsigned fabric = 0;
  // For a connection, whose initiator makes both directions. Its writer learns of a silent break
  // only by trying to get through.
  std::shared_ptr<Pipe> reverse;
  std::shared_ptr<Pipe> one_sided;
  Intent intent;
  bool is_stalled = false;
  bool is_accepted = false;
  bool is_turned_away = false;
  bool is_silent = false;
  // For a pipe of puts and gets that the reader's device serves. Once one has failed, so do all
  // until the writer has heard of them.
  bool is_one_sided = false;
  bool is_flushing = false;
  std::vector<std::pair<void*, OneSidedEnd>> outcomes;
  OneSidedEnd flushed_as = OneSidedEnd::dropped;
  // Those that have been started, and how far the reader's device has got with them.
  uint32_t started = 0;
  RmaPosition served;
};

class SimLink final : public Link, public DirectIo, public DeviceRma {
 public:
  static uint32_t packet_limit_of(unsigned fabric) { return kSmallestPacketLimit << fabric; }

  SimLink(Network& network, const TransportContext& context, const Address& peer, unsigned fabric)
      : Link(peer, context.stats.shm_eager_bytes,
             fabric == 0 ? context.stats.shm_pipelined_bytes : context.stats.tcp_pipelined_bytes),
        network_(network),
        owner_(context.owner),
        self_(context.self.id),
        fabric_(fabric) {
    caps.packet_limit = packet_limit_of(fabric);
    caps.eager_limit = network.shape.eager_limit;
    caps.direct_read = network.shape.direct != DirectAccess::none;
    caps.direct_needs_cpu = network.shape.direct == DirectAccess::by_cpu;
    direct = this;
    if (network.shape.direct == DirectAccess::by_device && network.serve_alone && fabric == 0)
      device_rma = this;
    caps.can_suspend = network.shape.most_links != 0 && fabric == 0;
    caps.can_break = network.shape.can_break;
    caps.may_gain_by_streams = network.shape.has_rails;
    caps.keeps_pages = network.shape.direct == DirectAccess::by_device;
    if (caps.direct_needs_cpu) caps.eager_fragment = kSmallestPacketLimit * 2 / 3;
  }

  std::byte* reserve(size_t size) noexcept override {
    const InTest test;
    network_.expect(size <= caps.packet_limit, "a packet is too large");
    if (state != State::ready) return nullptr;
    is_reserved_ = out->travelling.size() + out->arrived.size() < network_.shape.capacity;
    if (!is_reserved_) ++network_.full_links;
    return is_reserved_ ? room_ : nullptr;
  }
  void commit(const PacketHeader& header, size_t size, Urgency /*urgency*/) noexcept override {
    const InTest test;
    network_.expect(std::exchange(is_reserved_, false), "a commit has no reservation");
    network_.expect(rail == 0, "a packet is sent on a rail");
    network_.pulled_reads += proto::kind_of(header) == proto::Kind::read_rts ? 1 : 0;
    Pipe::Item& item = post();
    item.header = header;
    item.returned_key = std::exchange(returned_key_, 0);
    item.payload.assign(room_, room_ + size);
    if (network_.tamper) network_.tamper(self_, item.header, item.payload);
  }
  LinkCounts counts() const noexcept override {
    return out ? LinkCounts{out->sent, UINT64_MAX, out->confirmed} : LinkCounts();
  }
  bool confirm_arrival() noexcept override {
    return (!out ||
            (out->confirmed == out->sent && (!caps.can_suspend || out->finished.empty()))) &&
           (!rma || (rma->travelling.empty() && rma->outcomes.empty()));
  }

  RemoteKey make_rkey(LocalBuffer buffer, Access access) noexcept override {
    const InTest test;
    is_reserved_ = false;
    if (!caps.direct_read || network_.one_in(network_.direct_refusal_odds)) return {};
    network_.keys_.emplace(++network_.keys_made_, Network::Key{buffer.data, buffer.size, access});
    if (network_.old_pages)
      network_.keys_.at(network_.keys_made_).substitute = network_.old_pages(buffer, access);
    keys_.push_back(network_.keys_made_);
    return {{reinterpret_cast<uintptr_t>(buffer.data), network_.keys_made_}};
  }
  void release_rkey(const RemoteKey& rkey) noexcept override {
    network_.expect(caps.direct_needs_cpu || state != State::ready || rail != 0 ||
                        network_.keys_.at(rkey.buffer.key).is_returned,
                    "a transfer has ended, and its key has not been returned");
    network_.expect(network_.keys_.erase(rkey.buffer.key) == 1, "a key is released twice");
    std::erase(keys_, rkey.buffer.key);
  }
  void distrust(LocalBuffer buffer) noexcept override {
    const InTest test;
    if (network_.on_distrust) network_.on_distrust(buffer);
  }
  void return_rkey(RemoteBuffer buffer) noexcept override { returned_key_ = buffer.key; }
  LetGo let_go(const RemoteKey& rkey, const void* request) noexcept override {
    const InTest test;
    holds_a_buffer_ = rkey && !caps.direct_needs_cpu && !network_.has_substitutes;
    if (!caps.direct_needs_cpu && (!network_.has_substitutes || request != nullptr))
      return DirectIo::let_go(request != nullptr && network_.has_substitutes ? RemoteKey() : rkey,
                              request);
    Network::Key& key = network_.keys_.at(rkey.buffer.key);
    if (!caps.direct_needs_cpu) {
      if (key.substitute.empty()) key.substitute.assign(key.data, key.data + key.size);
    } else if (!was_written(rkey)) {
      key.use = Network::Key::Use::recalled;
    }
    return LetGo::done;
  }
  bool recall(const RemoteKey& rkey) noexcept override {
    if (!caps.direct_needs_cpu || was_written(rkey)) return false;
    network_.keys_.at(rkey.buffer.key).use = Network::Key::Use::recalled;
    return true;
  }
  bool was_written(const RemoteKey& rkey) const noexcept override {
    return caps.direct_needs_cpu &&
           network_.keys_.find(rkey.buffer.key)->second.use == Network::Key::Use::written;
  }
  Direct read(LocalBuffer to, RemoteBuffer from, void* request) noexcept override {
    return copy(Access::read, to.data, to.size, from, request);
  }
  Direct write(LocalBuffer from, RemoteBuffer to, void* request) noexcept override {
    return copy(Access::write, from.data, from.size, to, request);
  }
  bool can_access(uint64_t /*key*/) const noexcept override { return true; }
  OneSided access(Access access, LocalBuffer local, RemoteBuffer region,
                  void* request) noexcept override {
    const InTest test;
    is_reserved_ = false;
    if (network_.one_in(network_.direct_refusal_odds)) return OneSided::refused;
    if (!rma) {
      rma = network_.pipes_.emplace_back(std::make_shared<Pipe>());
      rma->from = out->from;
      rma->to = out->to;
      rma->is_broken = out->is_broken;
      rma->is_one_sided = true;
      rma->is_silent = out->is_silent;
      rma->served.channel = static_cast<uint32_t>(++network_.keys_made_);
      out->one_sided = rma;
    }
    if (rma->is_flushing || rma->travelling.size() >= network_.shape.capacity)
      return OneSided::later;
    rma->travelling.push_back({{}, {}, request, access, local.data, local.size, region});
    ++rma->started;
    return OneSided::started;
  }
  CopyPlan plan_copy(size_t size, CopyCase of, RemoteBuffer source) noexcept override {
    if (network_.shape.has_rails) return DirectIo::plan_copy(size, of, source);
    const size_t methods = caps.direct_needs_cpu && of.transfer != Transfer::rma_read ? 3 : 2;
    return {static_cast<CopyMethod>(network_.below(methods)), of, network_.time, {}};
  }

  LinkActivity activity() const noexcept override {
    return {delivered, delivered, delivered + counts().sent};
  }
  bool nudge() noexcept override { return state == State::ready; }

  void check_liveness(Nanos /*time*/, bool awaited) noexcept override {
    ++network_.liveness_checks;
    if (caps.can_break) return look_at_connection(awaited || !confirm_arrival());
    if (state == State::ready && in && in->is_closed_in_order) fate = Fate::closed;
    const auto departure = network_.departed_.find(remote.id);
    if (departure != network_.departed_.end())
      return close(Error(FI_ECONNRESET), departure->second);
    if (out && (out->is_broken || out->has_reader_gone)) close(Error(FI_ECONNRESET), Fate::failed);
  }
  // `insists` says that something waits for an answer from the other end.
  void look_at_connection(bool insists) {
    if (state == State::closing) return;
    if (state == State::ready && in->is_closed_in_order) fate = Fate::closed;
    const auto departure = network_.departed_.find(remote.id);
    if (network_.is_cut(self_, remote.id, fabric_) || out->is_silent) {
      if (insists || state == State::connecting)
        close(Error(FI_EHOSTUNREACH), fate == Fate::closed ? fate : Fate::cut_off);
    } else if (state == State::connecting && !out->is_accepted &&
               departure != network_.departed_.end()) {
      close(Error(FI_ECONNREFUSED), departure->second);
    } else if (out->is_turned_away) {
      is_turned_away = true;
      close(Error(FI_EHOSTUNREACH), Fate::cut_off);
    } else if (state == State::connecting && out->has_reader_gone && !out->is_accepted) {
      close(Error(FI_ECONNABORTED), out->is_closed_in_order ? Fate::closed : Fate::failed);
    } else if (out->is_broken) {
      close(Error(FI_ECONNRESET), in->is_closed_in_order ? Fate::closed : Fate::cut_off);
    }
  }
  bool probe() noexcept override {
    caps.can_break ? look_at_connection(true) : close(Error(FI_ECONNRESET), Fate::failed);
    return true;
  }
  void cut(Error cause) noexcept override {
    if (!caps.can_break) return abort(std::move(cause));
    if (cause.code() == FI_ECONNABORTED) {
      network_.expect(holds_a_buffer_, "a link was cut needlessly");
      network_.cuts_for_buffer += state != State::closing ? 1 : 0;
    }
    close(std::move(cause), Fate::cut_off);
  }

  bool say_goodbye() noexcept override {
    if (caps.can_break) {
      if (state == State::ready && !out->is_broken) out->is_closed_in_order = true;
      return true;
    }
    for (const auto& pipe : {in, out})
      if (pipe) pipe->is_closed_in_order = true;
    return true;
  }
  void abort(Error cause) noexcept override {
    if (cause.code() == FI_ECONNABORTED) {
      const InTest test;
      network_.expect(std::exchange(holds_a_buffer_, false), "a link was ended needlessly");
      network_.on_ended_for_buffer(self_, remote.id);
    }
    is_aborted = true;
    if (fate == Fate::cut_off) fate = Fate::failed;
    close(std::move(cause), Fate::failed);
    for (const uint64_t key : keys_) network_.keys_.at(key).use = Network::Key::Use::recalled;
  }
  bool is_halted() noexcept override {
    const InTest test;
    return !network_.is_being_written[self_];
  }
  PathReport describe() const override { return {FI_KEEL_PATH_PENDING, {}, "simulated"}; }

  void close(Error cause, Fate peer_fate) {
    const InTest test;
    if (state == State::closing) return;
    state = State::closing;
    failure = std::move(cause);
    fate = peer_fate;
    if (rma) rma->is_broken = true;
    if (!out) return;
    out->is_broken = true;
    out->travelling.clear();
    if (!caps.can_break) return;
    network_.sever(*in);
    if (in->one_sided) {
      in->one_sided->is_broken = true;
      served = in->one_sided->served;
    }
    if (rma && !is_aborted) doubt_puts();
  }

  std::shared_ptr<Pipe> out;
  std::shared_ptr<Pipe> in;
  std::shared_ptr<Pipe> rma;
  uint64_t delivered = 0;

 private:
  // The last acknowledgements are lost with the link.
  void doubt_puts() {
    if (rma->is_flushing) return;
    std::vector<void*> pending;
    for (; !rma->outcomes.empty() && !network_.one_in(4); rma->outcomes.pop_back())
      pending.insert(pending.begin(), rma->outcomes.back().first);
    for (const Pipe::Item& item : rma->travelling) pending.push_back(item.request);
    const auto count = static_cast<uint32_t>(pending.size());
    for (uint32_t index = 0; index < count; ++index)
      if (static_cast<proto::Request*>(pending[index])->kind() == proto::Kind::write)
        owner_.one_sided_in_doubt(pending[index],
                                  {{rma->served.channel, rma->started - count}, index + 1, count});
  }

  Pipe::Item& post() {
    ++out->sent;
    return out->travelling.emplace_back();
  }

  Direct copy(Access access, std::byte* local, size_t size, RemoteBuffer far, void* request) {
    const InTest test;
    is_reserved_ = false;
    if (!caps.direct_read || state != State::ready || network_.one_in(network_.direct_refusal_odds))
      return Direct::refused;
    if (!caps.direct_needs_cpu) {
      post() = {{}, {}, request, access, local, size, far};
      return Direct::started;
    }
    std::byte* memory = network_.resolve(far, size, access);
    if (memory == nullptr) return Direct::refused;
    move_bytes(access, local, memory, size);
    return Direct::finished;
  }

  Network& network_;
  LinkOwner& owner_;
  const uint64_t self_;
  const unsigned fabric_;
  bool is_reserved_ = false;
  bool holds_a_buffer_ = false;
  uint64_t returned_key_ = 0;
  std::vector<uint64_t> keys_;
  std::byte room_[2 * kSmallestPacketLimit];
};

class SimTransport final : public Transport {
 public:
  SimTransport(Network& network, const TransportContext& context, unsigned fabric)
      : network_(network), context_(context), fabric_(fabric) {
    network.transports_[fabric][context.self.id] = this;
    quota_.limit = fabric == 0 ? network.shape.most_links : 0;
  }
  ~SimTransport() override {
    for (SimLink& link : links_) drop(link);
    network_.transports_[fabric_].erase(context_.self.id);
    network_.departed_.emplace(context_.self.id, Fate::closed);
  }

  std::string_view obstacle(const Address& /*peer*/) const noexcept override { return {}; }
  uint32_t replay_limit() const noexcept override {
    return network_.shape.can_break ? SimLink::packet_limit_of(fabric_) : 0;
  }

  Link& connect(const Address& peer, const LinkHistory& history) override {
    const InTest test;
    if (network_.departed_.contains(context_.self.id))
      throw Unreachable(Error(FI_ECANCELED), Fate::failed);
    if (network_.connect_shortage) throw Error(network_.connect_shortage);
    if (network_.one_in(network_.connect_refusal_odds)) throw Error(FI_EMFILE);
    if (const auto departure = network_.departed_.find(peer.id);
        departure != network_.departed_.end() && !network_.shape.can_break) {
      if (!accept_all()) throw Error(FI_ENOMEM);
      throw Unreachable(Error(FI_ECONNREFUSED), departure->second);
    }
    network_.expect(quota() == nullptr || quota_.may_connect(), "a connection has no room");
    quota_.accepted_in_a_row = 0;
    SimLink& link = links_.emplace_back(network_, context_, peer, fabric_);
    // This attempt will be found to have failed, as when the peer's side is short of something.
    if (network_.one_in(network_.connect_refusal_odds)) {
      link.close(Error(FI_ENOMEM), Fate::failed);
    } else {
      network_.shape.can_break ? open(link, {history.generation, 0, history.has_other_way})
                               : send_hello(link);
    }
    count_links();
    return link;
  }
  std::vector<RailAddress> rail_addresses(const Link& /*ordered*/) const override {
    if (!network_.shape.has_rails || fabric_ != 0) return {};
    RailAddress address;
    address.ip.bytes.back() = static_cast<uint8_t>(context_.self.id);
    return {address};
  }
  Link& connect_rail(const Address& peer, const RailRequest& request) override {
    const InTest test;
    if (network_.one_in(network_.connect_refusal_odds)) throw Error(FI_EMFILE);
    SimLink& link = links_.emplace_back(network_, context_, peer, fabric_);
    link.rail = request.number;
    open(link, {0, request.number});
    return link;
  }
  const LinkQuota* quota() const noexcept override { return quota_.limit != 0 ? &quota_ : nullptr; }

  unsigned poll() noexcept override {
    const InTest test;
    if (quota() != nullptr && quota_.is_our_turn())
      in_keel([&] { context_.owner.quota_changed(); });
    const bool has_none_pending = accept_all();
    unsigned work = 0;
    // Each poll begins with another link.
    if (!links_.empty()) links_.splice(links_.end(), links_, links_.begin());
    for (auto link = links_.begin(); link != links_.end();) {
      if (network_.shape.can_break) {
        if (link->state == Link::State::connecting && link->out->is_accepted) establish(*link);
        if (network_.one_in(2)) link->look_at_connection(false);
      }
      // As a connection manager would, it tells of the peer's close at once.
      if (!network_.shape.can_break && quota() != nullptr && link->out &&
          link->out->has_reader_gone)
        link->close(Error(FI_ECONNRESET), fate_behind(*link));
      work += drain(*link);
      const bool is_drained = link->is_receiving ? link->in->arrived.empty()
                                                 : has_none_pending || network_.shape.can_break;
      if (link->state != Link::State::closing || !(link->is_aborted || is_drained) ||
          !link->is_halted()) {
        ++link;
        continue;
      }
      in_keel([&] { context_.owner.link_down(*link); });
      drop(*link);
      link = links_.erase(link);
    }
    count_links();
    if (std::exchange(has_quota_changed_, false)) in_keel([&] { context_.owner.quota_changed(); });
    return work;
  }
  void handle_events() noexcept override {}
  void tick() noexcept override {}
  bool needs_ticks() const noexcept override { return false; }
  void request_wakeups() noexcept override {}

  void abort_all() {
    for (SimLink& link : links_) link.abort(Error(FI_ECANCELED));
  }

 private:
  template <class Call>
  static auto in_keel(Call call) -> decltype(call()) {
    const InKeel keel;
    return call();
  }

  Fate fate_behind(const SimLink& link) const {
    if (link.out->is_closed_in_order || (link.in && link.in->is_closed_in_order))
      return Fate::closed;
    const auto departure = network_.departed_.find(link.remote.id);
    return departure != network_.departed_.end() ? departure->second : Fate::failed;
  }

  void count_links() {
    if (quota() == nullptr) return;
    const LinkQuota before = quota_;
    quota_.used = links_.size();
    quota_.connecting =
        static_cast<size_t>(std::ranges::count(links_, Link::State::connecting, &Link::state));
    quota_.waiting = waiting_;
    network_.most_links_seen = std::max(network_.most_links_seen, quota_.used);
    network_.expect(quota_.used <= quota_.limit, "an endpoint has too many links");
    has_quota_changed_ = has_quota_changed_ || quota_.used != before.used ||
                         quota_.connecting != before.connecting || quota_.waiting != before.waiting;
  }

  static void drop(SimLink& link) {
    link.close({}, Fate::failed);
    if (link.in) link.in->has_reader_gone = true;
  }

  std::shared_ptr<Pipe> make_pipe(const Address& from, uint64_t to) const {
    auto pipe = network_.pipes_.emplace_back(std::make_shared<Pipe>());
    pipe->from = from;
    pipe->to = to;
    pipe->fabric = fabric_;
    pipe->is_broken = pipe->is_silent = network_.is_cut(from.id, to, fabric_);
    return pipe;
  }

  void open(SimLink& link, Intent intent) const {
    link.in = link.out = make_pipe(context_.self.without_secret(), link.remote.id);
    if (!link.remote.has_secret()) return link.close(Error(FI_EACCES), Fate::failed);
    if (link.remote.id == context_.self.id) {
      link.out->is_accepted = true;
      return;
    }
    link.in = link.out->reverse = make_pipe(link.remote, context_.self.id);
    link.out->intent = intent;
    if (const auto peer = network_.transports_[fabric_].find(link.remote.id);
        peer != network_.transports_[fabric_].end())
      peer->second->pending_.push_back(link.out);
  }

  void establish(SimLink& link) const {
    link.is_receiving = true;
    make_ready(link);
  }

  void send_hello(SimLink& link) {
    link.out = make_pipe(context_.self, link.remote.id);
    if (const auto peer = network_.transports_[0].find(link.remote.id);
        peer != network_.transports_[0].end())
      peer->second->pending_.push_back(link.out);
    if ((network_.shape.is_optimistic && quota() == nullptr) || link.in) make_ready(link);
  }

  void make_ready(SimLink& link) const {
    link.state = Link::State::ready;
    ++context_.stats.peers_connected;
    in_keel([&] { context_.owner.link_ready(link); });
  }

  // Returns false if some connection has to wait for memory.
  bool accept_all() {
    waiting_ = 0;
    try {
      for (auto call = pending_.begin(); call != pending_.end();)
        call = accept(*call) ? pending_.erase(call) : std::next(call);
      return true;
    } catch (const std::bad_alloc&) {
      context_.owner.note_shortage(Error(FI_ENOMEM));
      return false;
    }
  }

  bool accept(const std::shared_ptr<Pipe>& pipe) {
    const bool is_connection = network_.shape.can_break;
    if (is_connection && (pipe->is_broken || network_.departed_.contains(context_.self.id)))
      return true;
    const Admission admission =
        in_keel([&] { return context_.owner.admit(*this, pipe->from, pipe->intent); });
    if (admission.verdict == Admission::no_rail) return pipe->has_reader_gone = true;
    if (admission.verdict == Admission::full) return pipe->is_turned_away = true;
    if (admission.verdict == Admission::wait || admission.verdict == Admission::connected)
      return false;
    auto* link = static_cast<SimLink*>(admission.own);
    // Of two connections that cross, that of the higher id stands.
    if (link != nullptr && (!link->out || (is_connection && (link->state == Link::State::closing ||
                                                             link->out->is_accepted ||
                                                             context_.self.id > pipe->from.id))))
      return false;
    if (link == nullptr && quota() != nullptr && links_.size() == quota_.limit) {
      ++waiting_;
      return false;
    }
    if (link == nullptr) {
      link = &links_.emplace_back(network_, context_, pipe->from, fabric_);
      link->rail = pipe->intent.rail;
      ++quota_.accepted_in_a_row;
      if (!in_keel([&] { return context_.owner.adopt(*this, *link); })) {
        links_.pop_back();
        pipe->has_reader_gone = true;
        pipe->is_closed_in_order =
            context_.owner.is_closing() && !network_.departed_.contains(context_.self.id);
        return true;
      }
    }
    if (is_connection) {
      for (const auto& own : {link->in, std::exchange(link->out, pipe->reverse)})
        if (own) own->is_broken = true;
      pipe->is_accepted = true;
    }
    link->in = pipe;
    link->is_receiving = true;
    if (!link->out) send_hello(*link);
    if (link->state == Link::State::connecting) make_ready(*link);
    count_links();
    return true;
  }

  unsigned drain(SimLink& link) {
    unsigned work = 0;
    // A device may report a write only after the peer's answer to it.
    if (link.out && !link.is_aborted && !network_.holds_completions &&
        !(link.caps.can_suspend && link.state == Link::State::ready && network_.one_in(2)))
      for (void* request : std::exchange(link.out->finished, {}))
        if (!link.is_aborted)
          in_keel([&] { context_.owner.direct_finished(link, request); }), ++work;
    if (link.rma && !link.is_aborted) {
      for (const auto& outcome : std::exchange(link.rma->outcomes, {}))
        in_keel([&] { context_.owner.one_sided_finished(outcome.first, outcome.second); }), ++work;
      if (link.rma->travelling.empty()) link.rma->is_flushing = false;
    }
    for (size_t left = 1 + network_.below(8); left != 0; --left, ++work) {
      if (!link.is_receiving || link.in->arrived.empty() || link.is_aborted) break;
      const Pipe::Item& item = link.in->arrived.front();
      const Packet packet{item.header, item.payload.data(), item.payload.size()};
      if (const auto key = network_.keys_.find(item.returned_key); key != network_.keys_.end())
        key->second.is_returned = true;
      if (!in_keel([&] { return context_.owner.deliver(link, {&packet, 1}) != 0; })) {
        ++network_.redeliveries;
        break;
      }
      if (network_.on_delivery) network_.on_delivery(link.remote.id, context_.self.id, packet);
      link.in->arrived.pop_front();
      ++link.delivered;
    }
    return work;
  }

  Network& network_;
  const TransportContext context_;
  const unsigned fabric_;
  std::list<SimLink> links_;
  std::list<std::shared_ptr<Pipe>> pending_;
  LinkQuota quota_;
  size_t waiting_ = 0;
  bool has_quota_changed_ = false;
};

std::unique_ptr<Driver> Network::make_driver(unsigned fabric) {
  struct SimDriver final : Driver {
    SimDriver(Network& own_network, unsigned own_fabric)
        : network(own_network), fabric(own_fabric) {}
    const char* title() const override { return fabric == 0 ? "the simulation" : "its fallback"; }
    std::unique_ptr<Transport> open(const TransportContext& context) override {
      return std::make_unique<SimTransport>(network, context, fabric);
    }
    Network& network;
    const unsigned fabric;
  };
  return std::make_unique<SimDriver>(*this, fabric);
}

void Network::expect(bool condition, const char* what) {
  const InTest test;
  if (!condition && fault.empty()) fault = what;
}

std::byte* Network::resolve(RemoteBuffer buffer, size_t size, Access access) {
  const auto found = keys_.find(buffer.key);
  if (found == keys_.end() || found->second.use != Key::Use::open || found->second.is_returned)
    return nullptr;
  Key& key = found->second;
  auto* memory = reinterpret_cast<std::byte*>(buffer.address);
  const bool is_covered =
      key.access == access && memory >= key.data && memory + size <= key.data + key.size;
  expect(is_covered, "a direct copy leaves what its key covers");
  if (access == Access::write) key.use = Key::Use::written;
  ++direct_copies;
  if (!is_covered) return nullptr;
  return key.substitute.empty() ? memory : &key.substitute[memory - key.data];
}

void Network::carry(Pipe& pipe) {
  Pipe::Item item = std::move(pipe.travelling.front());
  pipe.travelling.pop_front();
  if (pipe.is_one_sided) {
    const bool was_flushing = pipe.is_flushing;
    const bool is_silent = was_flushing ? pipe.flushed_as == OneSidedEnd::doubtful
                                        : departed_.contains(pipe.to) || one_in(silence_odds);
    // After silence, any of them may have landed.
    std::byte* memory = (is_silent ? one_in(2) : was_flushing) || departed_.contains(pipe.to)
                            ? nullptr
                            : serve_alone(pipe.to, item.remote, item.size, item.access);
    pipe.is_flushing = memory == nullptr || is_silent;
    pipe.flushed_as = is_silent ? OneSidedEnd::doubtful : OneSidedEnd::dropped;
    pipe.outcomes.emplace_back(item.request, !pipe.is_flushing           ? OneSidedEnd::done
                                             : is_silent || was_flushing ? pipe.flushed_as
                                                                         : OneSidedEnd::refused);
    ++pipe.served.sequence;
    if (pipe.is_flushing || !tells_progress) pipe.served = {};
    ++(pipe.is_flushing ? flushed : served_alone);
    if (memory == nullptr) return;
    move_bytes(item.access, item.local, memory, item.size);
  } else if (item.request == nullptr) {
    pipe.arrived.push_back(std::move(item));
  } else if (std::byte* memory = resolve(item.remote, item.size, item.access)) {
    move_bytes(item.access, item.local, memory, item.size);
    pipe.finished.push_back(item.request);
  } else {
    // As on a NIC, a bad key ends the connection.
    pipe.is_broken = true;
    return;
  }
  ++pipe.confirmed;
}

void Network::carry_some() {
  std::erase_if(pipes_, [](const auto& pipe) { return pipe->is_broken; });
  if (pipes_.empty()) return;
  Pipe& pipe = *pipes_[below(pipes_.size())];
  for (size_t left = 1 + below(8); left != 0 && pipe.can_carry(); --left) carry(pipe);
}

void Network::carry_all() {
  std::erase_if(pipes_, [](const auto& pipe) { return pipe->is_broken; });
  for (const auto& pipe : pipes_)
    while (pipe->can_carry()) carry(*pipe);
}

// A direct copy that is under way gets half done.
void Network::sever(Pipe& pipe) {
  if (std::exchange(pipe.is_broken, true) || pipe.travelling.empty() || pipe.is_one_sided ||
      !shape.can_break)
    return;
  const Pipe::Item& item = pipe.travelling.front();
  std::byte* memory =
      item.request != nullptr ? resolve(item.remote, item.size, item.access) : nullptr;
  if (memory == nullptr) return;
  move_bytes(item.access, item.local, memory, item.size / 2);
  ++torn_copies;
}

void Network::reset(uint64_t one, uint64_t other) {
  for (const auto& pipe : pipes_)
    if (std::minmax(pipe->from.id, pipe->to) == std::minmax(one, other)) sever(*pipe);
}

void Network::cut(uint64_t one, uint64_t other, unsigned fabrics) {
  cut_[std::minmax(one, other)] |= fabrics;
  for (const auto& pipe : pipes_) {
    if (pipe->is_broken || !is_cut(pipe->from.id, pipe->to, pipe->fabric)) continue;
    pipe->is_silent = true;
    sever(*pipe);
  }
}

void Network::harm_a_rail() {
  std::vector<Pipe*> rails;
  for (const auto& pipe : pipes_)
    if (pipe->intent.rail != 0 && !pipe->is_broken) rails.push_back(pipe.get());
  if (rails.empty()) return;
  Pipe& pipe = *rails[below(rails.size())];
  one_in(2) ? sever(pipe) : void(pipe.is_stalled = true);
}

void Network::kill(uint64_t id) {
  departed_.emplace(id, Fate::failed);
  for (auto& fabric : transports_)
    if (fabric.contains(id)) fabric.at(id)->abort_all();
}

}  // namespace keel::sim

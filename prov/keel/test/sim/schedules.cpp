// Random calls, delays and faults among a few endpoints, checked against the model. KEEL_SEEDS=N or
// KEEL_SEEDS=FIRST-LAST runs other schedules than the usual ones.
#include <unistd.h>

#include <cinttypes>
#include <csignal>

#include "client/pattern.h"
#include "core/loss_report.h"
#include "fabtests/harness/runner.h"
#include "prov/keel/test/sim/model.h"

using namespace keel;
using namespace keel::sim;

namespace {

using Type = Operation::Type;

constexpr size_t kLargest = 20000;
constexpr size_t kRegionBytes = 256 << 10;
// Each node has a region that lasts, and one that it may close. Both begin with a word for
// atomics, then bytes to read, then room in which each write gets a place of its own.
enum Key : uint64_t { kLasting, kClosable, kUnknownKey };
constexpr size_t kReadable = 8;

// How often the schedules have reached each rare case. The tests require a minimum of each.
struct Coverage {
  Stats stats;
  size_t redeliveries = 0;
  size_t full_links = 0;
  size_t direct_copies = 0;
  size_t served_alone = 0;
  size_t flushed = 0;
  size_t doubtful_puts = 0;
  size_t torn_copies = 0;
  size_t cuts_for_buffer = 0;
  size_t closings = 0;
  size_t pulled_reads = 0;
  Model::Cancelled cancelled;
};

struct Player {
  Player(Network& network, uint64_t id, const proto::ProtocolOptions& options)
      : node(network, id, options) {
    for (const Key key : {kLasting, kClosable}) {
      memory[key] = std::make_unique_for_overwrite<std::byte[]>(kRegionBytes);
      std::memset(memory[key].get(), 0, kReadable);
      client::fill_pattern(&memory[key][kReadable], kLargest, id);
      regions[key].key = key;
      regions[key].start = reinterpret_cast<uintptr_t>(memory[key].get());
      regions[key].size = kRegionBytes;
      regions[key].access = FI_REMOTE_READ | FI_REMOTE_WRITE;
      node.resources.regions.add(regions[key]);
    }
  }

  std::unique_ptr<std::byte[]> memory[2];
  memory::Region regions[2];
  size_t written = kReadable + kLargest;
  enum class Region { open, closing, closed } closable = Region::open;
  bool is_closing = false;
  std::vector<Operation*> claims;
  // Those that have been taken from the queue early.
  std::deque<Event> events;
  Node node;
};

class Schedule {
 public:
  Schedule(uint64_t seed, Coverage& coverage)
      : network_(seed, shape_for(seed)), coverage_(coverage) {
    const proto::ProtocolOptions options{size_t{2} << below(6),
                                         one_in(4),
                                         {40, 16384, 4, 2 * kSmallestPacketLimit},
                                         one_in(8),
                                         true};
    if (one_in(2))
      network_.serve_alone = [this](uint64_t target, RemoteBuffer region, size_t size,
                                    Access access) {
        return players_[target - 1].node.reach(region, size, access);
      };
    for (uint64_t id = 1, count = 2 + below(3); id <= count; ++id)
      players_.emplace_back(network_, id, options);
    for (Player& player : players_)
      if (!one_in(3) && !network_.shape.has_rails) {
        player.node.worker->protocols().is_server = true;
        model_.servers.insert(player.node.id);
      }
    network_.silence_odds = one_in(3) ? 6 : 0;
    model_.loses_acknowledgements =
        network_.silence_odds != 0 || (network_.shape.can_break && network_.serve_alone);
    if (network_.shape.direct == DirectAccess::by_device && one_in(2) && !network_.shape.has_rails)
      network_.old_pages = [this](LocalBuffer buffer, Access /*access*/) {
        // Puts are not checked.
        return std::vector(
            model_.is_put(buffer.data) || is_region(buffer.data) || !one_in(3) ? 0 : buffer.size,
            std::byte{0x01});
      };
    network_.connect_refusal_odds = one_in(3) ? 2 : 0;
    network_.direct_refusal_odds = one_in(2) ? 4 : 0;
    network_.has_substitutes = one_in(2);
    network_.on_ended_for_buffer = [this](uint64_t one, uint64_t other) { model_.cut(one, other); };
    network_.on_delivery = [this](uint64_t from, uint64_t to, const Packet& packet) {
      const proto::Kind kind = proto::kind_of(packet.header);
      coverage_.closings += kind == proto::Kind::closing ? 1 : 0;
      if (kind == proto::Kind::message || kind == proto::Kind::rts)
        arrivals_.push_back({from, to, packet.header.data});
      if (kind == proto::Kind::rts) announced_[{from, source_of(packet)}] = packet.header.data;
      if (kind == proto::Kind::cancel)
        arrivals_.push_back({from, to, announced_[{from, packet.header.tag}], true});
    };
  }

  void run() {
    // Each schedule has its own mix, so that some flood, some idle and some lack memory.
    using Action = void (Schedule::*)(Player&);
    const std::pair<Action, size_t> weights[] = {
        {&Schedule::send, 10 + below(60)},
        {&Schedule::receive, below(40)},
        {&Schedule::peek, below(6)},
        {&Schedule::cancel, below(3)},
        {&Schedule::cancel_any, one_in(2) ? below(12) : 0},
        {&Schedule::stop, one_in(3) ? 6 : 0},
        {&Schedule::access, below(20)},
        {&Schedule::poll, 20 + below(80)},
        {&Schedule::carry, 20 + below(80)},
        {&Schedule::read_events, 1 + below(30)},
        {&Schedule::pass_time, 1 + below(20)},
        {&Schedule::starve, one_in(2) ? 15 : 0},
        {&Schedule::flood, one_in(3) ? 2 : 0},
        {&Schedule::wait_for_checks, one_in(4) ? 10 : 0},
        {&Schedule::close_region, below(4)},
        {&Schedule::forget, one_in(3) ? 8 : 0},
        {&Schedule::disrupt, one_in(2) ? 1 : 0},
        {&Schedule::flap, network_.shape.can_break ? below(network_.shape.has_rails ? 3 : 16) : 0},
        {&Schedule::harm_a_rail, network_.shape.has_rails ? below(10) : 0}};
    std::vector<Action> actions;
    for (const auto& [action, weight] : weights) actions.insert(actions.end(), weight, action);
    if (network_.shape.has_rails) open_rails();
    for (int round = 0; round < 2; ++round) {
      for (size_t steps = 50 + below(400); steps != 0; --steps) {
        Player& player = players_[below(players_.size())];
        (this->*(player.is_closing ? &Schedule::poll : actions[below(actions.size())]))(player);
        catch_up();
      }
      // Quiet times let links be released, so that the next round finds some half closed.
      if (round == 0 && one_in(2)) settle();
      for (size_t checks = below(5); round == 0 && checks != 0; --checks)
        turn(association::Associations::kCheckInterval);
    }
    settle();
    finish();
  }

  // A few operations of every kind, with one fault after so many moves. Returns false if they were
  // over before that.
  bool run_with_fault(size_t moves, unsigned fabrics) {
    network_.connect_refusal_odds = 0;
    for (int round = 0; round < 3; ++round)
      for (Player& player : players_) send(player), access(player), receive(player), catch_up();
    for (size_t move = 0; move < moves; ++move) {
      if (model_.unfinished() == nullptr) break;
      Player& player = players_[move / 2 % players_.size()];
      move % 2 == 0 ? poll(player) : network_.carry_some();
      read_events(player);
      want_all(player);
      network_.time += 10 * kMicrosecond;
    }
    const bool is_under_way = model_.unfinished() != nullptr;
    for (const Player& one : players_)
      for (const Player& other : players_)
        fabrics != 0 ? network_.cut(one.node.id, other.node.id, fabrics)
                     : network_.reset(one.node.id, other.node.id);
    for (int turns = 0; turns < 6 && fabrics != 0; ++turns) turn(110 * kMillisecond);
    settle();
    finish();
    return is_under_way;
  }

 private:
  struct Arrival {
    uint64_t from;
    uint64_t to;
    uint64_t number;
    bool is_withdrawn = false;
  };

  static uint64_t source_of(const Packet& packet) {
    proto::Rts rts{};
    proto::PayloadReader(packet).take(rts);
    return static_cast<uint64_t>(rts.source);
  }

  static NetworkShape shape_for(uint64_t seed) {
    constexpr uint32_t kEagerLimits[] = {0, 100, kSmallestPacketLimit, 10000};
    const auto direct = static_cast<DirectAccess>(seed % 3);
    const uint64_t faults = direct != DirectAccess::by_cpu ? seed / 504 % 4 : 0;
    const bool has_few_links = seed / 168 % 3 == 2;
    return {
        direct,
        size_t{1} << seed / 3 % 7,
        kEagerLimits[seed / 21 % 4],
        seed / 84 % 2 == 0,
        has_few_links ? size_t{2} : 0,
        faults != 0,
        faults == 3,
        faults == 2 ? kSecond : kForEver,
        faults != 0 && direct == DirectAccess::by_device && !has_few_links && seed / 2016 % 2 == 1};
  }

  bool is_region(const std::byte* data) const {
    return std::ranges::any_of(players_, [&](const Player& player) {
      return std::ranges::any_of(player.regions, [&](const memory::Region& region) {
        return region.range().contains(Range::of(data, 1));
      });
    });
  }
  size_t below(size_t bound) { return network_.below(bound); }
  bool one_in(size_t odds) { return network_.one_in(odds); }
  Player& anyone() { return players_[below(players_.size())]; }
  size_t any_size() {
    constexpr size_t kBounds[] = {9, 33, 70, 4097, 4097, 9000, kLargest};
    if (network_.shape.has_rails && !one_in(4)) return kLargest - below(kLargest / 2);
    return below(kBounds[below(std::size(kBounds))]);
  }
  IoList pieces_of(Operation& operation) {
    const size_t cut = one_in(5) ? below(operation.size + 1) : operation.size;
    IoList list;
    list.append(operation.buffer.data(), cut);
    list.append(operation.buffer.data() + cut, operation.size - cut);
    return list;
  }

  // A call may drive progress, and the model hears of the call before what that brought.
  void catch_up() {
    // Refusals end in time to be a passing shortage.
    if (network_.time >= kShortagePatience) network_.connect_refusal_odds = 0;
    for (const Arrival& arrival : arrivals_) {
      Player& player = players_[arrival.to - 1];
      if (!model_.is_broken(arrival.from, arrival.to)) continue;
      while (const std::optional<Event> event = player.node.next_event())
        model_.foresee(player.events.emplace_back(*event));
    }
    for (const Arrival& arrival : std::exchange(arrivals_, {}))
      arrival.is_withdrawn ? model_.withdrawn(arrival.to, arrival.number)
                           : model_.arrived(arrival.from, arrival.to, arrival.number);
    CHECK_EQ(network_.fault, "");
  }

  uint64_t transmit_flags(size_t size) {
    constexpr uint64_t kLevels[] = {
        0, 0, 0, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE, FI_FENCE};
    if (size <= proto::kInjectLimit && one_in(2))
      return FI_INJECT | (one_in(4) ? FI_COMPLETION : 0);
    return FI_COMPLETION | kLevels[below(std::size(kLevels))];
  }

  void send(Player& player) {
    const size_t size = any_size();
    // Most go to one peer, so that its credit runs out.
    send_one(player, (one_in(3) ? anyone() : players_[0]).node.id, size, transmit_flags(size));
  }

  // Enough injects to run out of credit, after which their sender may close.
  void flood(Player& player) {
    const uint64_t to = anyone().node.id;
    for (size_t count = below(12); count != 0; --count) {
      send_one(player, to, proto::kInjectLimit >> below(2), FI_INJECT | (one_in(4) ? FI_FENCE : 0));
      turn(0);
    }
    if (one_in(8)) begin_closing(player);
  }

  void send_one(Player& player, uint64_t to, size_t size, uint64_t flags) {
    const bool is_tagged = !one_in(8);
    flags |= FI_REMOTE_CQ_DATA | (is_tagged ? FI_TAGGED : FI_MSG);
    Operation& message = model_.draft(Type::send, player.node.id, to, flags, size);
    message.tag = is_tagged ? below(8) : 0;
    model_.called(message, player.node.send(to, {pieces_of(message), message.tag, message.number,
                                                 &message, flags}));
  }

  Operation& draft_receive(Player& player, Type type, uint64_t flags) {
    const bool is_tagged = type == Type::peek || !one_in(8);
    Operation& wanted = model_.draft(type, player.node.id, one_in(2) ? anyone().node.id : 0,
                                     flags | FI_COMPLETION | (is_tagged ? FI_TAGGED : FI_MSG),
                                     type == Type::peek ? 0
                                     : one_in(6)        ? any_size()
                                                        : kLargest);
    wanted.tag = is_tagged ? below(8) : 0;
    wanted.ignore = is_tagged && one_in(2) ? below(8) : 0;
    return wanted;
  }
  int post(Player& player, Operation& wanted) {
    const int result = player.node.receive(
        wanted.peer,
        {pieces_of(wanted), wanted.tag, wanted.ignore, nullptr, &wanted, wanted.flags});
    model_.called(wanted, result);
    return result;
  }

  void receive(Player& player) {
    if (player.claims.empty() || one_in(2))
      return void(post(player, draft_receive(player, Type::receive, 0)));
    // A claimed receive must have its peek's context, so it takes over that operation.
    Operation& claim = *player.claims.back();
    read_events(player);
    if (!claim.is_over) return;
    claim.buffer.assign(claim.size = kLargest, kScribble);
    const uint64_t flags = FI_CLAIM | FI_TAGGED | FI_COMPLETION;
    if (player.node.receive(0, {pieces_of(claim), 0, 0, nullptr, &claim, flags}) != 0) return;
    claim.type = Type::receive;
    claim.is_over = false;
    claim.match->match = &claim;
    player.claims.pop_back();
  }

  void peek(Player& player) {
    Operation& wanted = draft_receive(player, Type::peek, FI_PEEK | (one_in(2) ? FI_CLAIM : 0));
    if (post(player, wanted) == 0 && wanted.match != nullptr && (wanted.flags & FI_CLAIM) != 0)
      player.claims.push_back(&wanted);
  }

  void cancel(Player& player) {
    auto& posted = model_.posted(player.node.id);
    if (!posted.empty())
      cancel(player, **std::next(posted.begin(), static_cast<long>(below(posted.size()))));
  }

  void cancel_any(Player& player) {
    const std::vector<Operation*> pending = model_.pending(player.node.id);
    if (!pending.empty()) cancel(player, *pending[below(pending.size())]);
  }

  void cancel(Player& player, Operation& operation) {
    model_.cancelling(operation);
    const auto call = [&] { return player.node.worker->cancel(&operation), 0; };
    while (player.node.call(call) != 0) heap.failing = 0;
  }

  // The others go on for longer than a cancellation waits for a silent peer. What a server has
  // cancelled must end meanwhile.
  void stop(Player& stopped) {
    // Only the end of its link takes a key from a device.
    const bool ends_links =
        network_.shape.direct == DirectAccess::by_device && !network_.has_substitutes;
    if (!one_in(ends_links ? 2 : 4) || network_.time > 3 * kSecond) return;
    heap.failing = 0;
    if (Player& sender = anyone(); ends_links && &sender != &stopped && !sender.is_closing) {
      settle();
      send_one(sender, stopped.node.id, kLargest, FI_COMPLETION);
      catch_up();
    }
    for (Player& player : players_)
      for (size_t count = below(12); count != 0 && &player != &stopped && !player.is_closing;
           --count)
        cancel_any(player);
    for (int turns = 0; turns < (ends_links ? 90 : 50); ++turns) turn(50 * kMillisecond, &stopped);
    for (Player& player : players_)
      if (&player != &stopped && !player.is_closing && model_.servers.contains(player.node.id))
        for (const Operation* operation : model_.pending(player.node.id))
          CHECK(!operation->is_cancelled || operation->other_end() != stopped.node.id);
  }

  void access(Player& player) {
    Player& target = anyone();
    const size_t choice = below(3);
    const Type type = choice == 0 ? Type::write : choice == 1 ? Type::read : Type::atomic;
    const size_t size = type == Type::atomic ? 16 : any_size();
    const Key key = type == Type::atomic ? kLasting
                    : one_in(10)         ? kUnknownKey
                    : one_in(3)          ? kClosable
                                         : kLasting;
    if (target.written + size > kRegionBytes) return;
    const uint64_t flags = type == Type::write
                               ? transmit_flags(size) | (one_in(3) ? FI_REMOTE_CQ_DATA : 0)
                               : FI_COMPLETION | (one_in(8) ? FI_FENCE : 0);
    // Never silent, since the model has no way to tell when such a write has landed.
    Operation& rma =
        model_.draft(type, player.node.id, target.node.id, flags | FI_COMPLETION, size);
    const size_t offset = type == Type::write ? std::exchange(target.written, target.written + size)
                          : type == Type::read ? kReadable
                                               : 0;
    rma.remote = &target.memory[key % 2][offset];
    if (type == Type::write && key == kLasting) std::memset(rma.remote, 0, size);
    rma.may_be_refused = key != kLasting;
    rma.must_be_refused =
        key == kUnknownKey || (key == kClosable && target.closable != Player::Region::open);
    const uint64_t one = 1;
    if (type == Type::atomic) std::memcpy(rma.buffer.data(), &one, sizeof one);
    const auto kind = static_cast<proto::Kind>(static_cast<size_t>(proto::Kind::write) + choice);
    const IoList buffer = type == Type::atomic ? IoList(rma.buffer.data(), size) : pieces_of(rma);
    model_.called(rma,
                  player.node.access(target.node.id, {kind, buffer, offset, key, &rma, rma.flags}));
  }

  void poll(Player& player) {
    Node& node = player.node;
    if (!node.worker) return;
    if (player.is_closing) {
      const Stats stats = node.stats();
      if (!node.close_step()) return;
      coverage_.stats += stats;
      return model_.closed(node.id);
    }
    one_in(8) ? node.progress_in_background() : node.progress();
    revoke(player);
  }

  void revoke(Player& player) {
    Node& node = player.node;
    if (player.closable != Player::Region::closing || node.call([&] {
          return node.worker->revoke(player.regions[kClosable], false) ? 0 : 1;
        }) != 0)
      return;
    // A peer that still read or wrote it would now get wrong bytes, or leave some.
    std::memset(player.memory[kClosable].get(), 0, player.written);
    player.closable = Player::Region::closed;
    closed_bytes_[node.id] = player.written;
  }

  void carry(Player& /*player*/) { network_.carry_some(); }
  void read_events(Player& player) {
    catch_up();
    for (const Event& event : std::exchange(player.events, {})) model_.ended(event);
    while (const std::optional<Event> event = player.node.next_event()) model_.ended(*event);
  }
  void pass_time(Player& /*player*/) {
    network_.time += one_in(20) ? 70 * kMillisecond : 30 * kMicrosecond;
  }
  void wait_for_checks(Player& /*player*/) {
    network_.time += association::Associations::kCheckInterval;
  }
  void starve(Player& /*player*/) {
    heap.skipped = below(6);
    heap.failing = one_in(2) ? 1 : 1 + below(20);
  }
  void forget(Player& player) { player.node.remove_address(anyone().node.id); }

  void close_region(Player& player) {
    if (player.closable != Player::Region::open) return;
    player.node.resources.regions.remove(player.regions[kClosable]);
    player.closable = Player::Region::closing;
    revoke(player);
  }

  // The model hears only of a fault that may excuse a failure. With no fabric, it is a reset.
  void cut(Player& player, unsigned fabrics) {
    const uint64_t other = anyone().node.id;
    fabrics != 0 ? network_.cut(player.node.id, other, fabrics)
                 : network_.reset(player.node.id, other);
    if (!network_.shape.can_break || network_.shape.peer_timeout != kForEver)
      model_.cut(player.node.id, other);
  }

  void flap(Player& player) {
    const size_t choice = below(8);
    if (choice <= 4) cut(player, choice < 4 ? 0 : 1 + static_cast<unsigned>(below(3)));
    if (choice > 4) network_.heal();
    // Long enough for a link to be found silent, for a faster one to be tried, or for the timeout.
    for (size_t turns = one_in(4) ? below(12) : 0; turns != 0; --turns)
      turn(110 * kMillisecond, one_in(4) ? &anyone() : nullptr);
  }

  // Most schedules would be over before their traffic had opened any.
  void open_rails() {
    for (Player& from : players_)
      for (Player& to : players_) send_one(from, to.node.id, kLargest, FI_COMPLETION), catch_up();
    settle();
    for (int turns = 0; turns < 4; ++turns) turn(kMillisecond);
  }

  void harm_a_rail(Player& /*player*/) { network_.harm_a_rail(); }

  void disrupt(Player& player) {
    const size_t choice = below(4);
    if (choice == 0) {
      cut(player, 3);
    } else {
      if (choice == 2) network_.kill(player.node.id), model_.killed(player.node.id);
      begin_closing(player);
    }
  }

  void begin_closing(Player& player) {
    read_events(player);
    model_.began_closing(player.node.id);
    player.is_closing = true;
    poll(player);
  }

  // Everything moves once.
  void turn(Nanos time, const Player* stopped = nullptr) {
    network_.time += time;
    network_.carry_all();
    for (Player& player : players_) {
      if (&player == stopped) continue;
      poll(player);
      read_events(player);
    }
  }

  void want_all(Player& player) {
    for (auto& messages = model_.unexpected(player.node.id); !messages.empty();) {
      Operation& wanted =
          model_.draft(Type::receive, player.node.id, 0,
                       FI_COMPLETION | (messages.front()->flags & (FI_TAGGED | FI_MSG)), kLargest);
      wanted.ignore = UINT64_MAX;
      CHECK_EQ(post(player, wanted), 0);
    }
  }

  // With faults at an end and every message wanted, all must finish.
  void settle() {
    heap.failing = 0;
    if (network_.shape.peer_timeout == kForEver || one_in(2)) network_.heal();
    for (int turns = 0;; ++turns) {
      bool is_settled = true;
      for (Player& player : players_) {
        if (player.is_closing) is_settled &= !player.node.worker;
        if (player.is_closing) continue;
        want_all(player);
        if (!player.claims.empty()) receive(player);
        is_settled &= player.claims.empty() && player.closable != Player::Region::closing;
      }
      const Operation* late = model_.unfinished();
      if (is_settled && late == nullptr) return;
      if (turns == 5000)
        test::fail(__FILE__, __LINE__,
                   late == nullptr ? "a node does not close"
                                   : format("operation %" PRIu64 " of type %d, from %" PRIu64
                                            " to %" PRIu64 ", never ends",
                                            late->number, static_cast<int>(late->type), late->node,
                                            late->peer));
      turn(turns % 8 == 7 ? 30 * kMillisecond : 10 * kMicrosecond);
    }
  }

  void finish() {
    for (Player& player : players_) {
      if (player.is_closing) continue;
      while (!model_.posted(player.node.id).empty()) cancel(player);
      turn(kMillisecond);
      CHECK_THAT(player.node.sends.successes + player.node.sends.errors, ==,
                 model_.sends_of(player.node.id));
      // A peer that was cut off may have had a last message on its way.
      if (model_.unexpected(player.node.id).empty())
        CHECK_EQ(player.node.stats().unexpected_bytes, 0);
    }
    for (Player& player : players_)
      if (!player.is_closing) begin_closing(player);
    settle();
    model_.check_buffers();
    for (Player& player : players_) {
      uint64_t sum = 0;
      std::memcpy(&sum, player.memory[kLasting].get(), sizeof sum);
      const auto [least, most] = model_.sum_of_atomics(player.node.id);
      CHECK(sum >= least && sum <= most);
      const std::byte* closed = player.memory[kClosable].get();
      const size_t size = closed_bytes_[player.node.id];
      CHECK(size == 0 || std::memcmp(closed, closed + 1, size - 1) == 0);
    }
    CHECK_EQ(network_.open_keys(), 0);
    coverage_.redeliveries += network_.redeliveries;
    coverage_.full_links += network_.full_links;
    coverage_.direct_copies += network_.direct_copies;
    coverage_.served_alone += network_.served_alone;
    coverage_.cancelled.unsent += model_.cancelled.unsent;
    coverage_.cancelled.withdrawn += model_.cancelled.withdrawn;
    coverage_.cancelled.abandoned += model_.cancelled.abandoned;
    coverage_.cancelled.by_ending_link += model_.cancelled.by_ending_link;
    coverage_.pulled_reads += network_.pulled_reads;
    coverage_.flushed += network_.flushed;
    coverage_.torn_copies += network_.torn_copies;
    coverage_.cuts_for_buffer += network_.cuts_for_buffer;
    coverage_.doubtful_puts += model_.doubtful_puts;
  }

  Network network_;
  Coverage& coverage_;
  Model model_;
  std::vector<Arrival> arrivals_;
  // The number of each large message, by its sender and its id there.
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> announced_;
  std::map<uint64_t, size_t> closed_bytes_;
  std::deque<Player> players_;
};

char seed_line[64];

// An assertion or a crash ends the process, and must name its seed too.
void name_seed(int signal_number) {
  [[maybe_unused]] const ssize_t size = write(STDERR_FILENO, seed_line, std::strlen(seed_line));
  std::signal(signal_number, SIG_DFL);
  std::raise(signal_number);
}

// KEEL_SEEDS is one seed, or a range such as 0-299. Returns whether it is set.
bool choose_seeds(uint64_t& first, uint64_t& last) {
  const char* chosen = std::getenv("KEEL_SEEDS");
  if (chosen != nullptr && std::sscanf(chosen, "%" SCNu64 "-%" SCNu64, &first, &last) == 1)
    last = first;
  return chosen != nullptr;
}

}  // namespace

// A reset, an outage of the first transport, and one of both.
TEST(a_fault_at_any_step_loses_nothing) {
  Coverage coverage;
  size_t steps = 0;
  // These seeds have two transports, with and without a device, and every other shape.
  uint64_t first = 1513;
  uint64_t last = 2015;
  const bool is_chosen = choose_seeds(first, last);
  for (uint64_t seed = first; seed <= last; seed += seed % 3 == 1 ? 1 : 26)
    for (const unsigned fabrics : {0, 1, 3})
      for (size_t moves = 0;; ++moves, ++steps) {
        bool goes_on = false;
        const std::string problem = test::thrown_by(
            [&] { goes_on = Schedule(seed, coverage).run_with_fault(moves, fabrics); });
        if (!problem.empty())
          throw std::runtime_error(format("%s; seed %" PRIu64 ", fault %u, move %zu",
                                          problem.c_str(), seed, fabrics, moves));
        if (!goes_on) break;
      }
  if (is_chosen) return CHECK_THAT(steps, >, 0);
  CHECK_THAT(steps, >, 5000);
  CHECK(coverage.torn_copies > 50 && coverage.stats.path_changes > 1000 &&
        coverage.stats.packets_replayed > 1000);
}

TEST(seeded_schedules_agree_with_the_model) {
  uint64_t first = 0;
  uint64_t last = 3999;
  const bool is_chosen = choose_seeds(first, last);
  std::signal(SIGABRT, name_seed);
  std::signal(SIGSEGV, name_seed);

  // The first report makes a count that lasts as long as the process.
  core::report_loss("nobody", Error(FI_ECONNRESET), "");
  Coverage coverage;
  for (uint64_t seed = first; seed <= last; ++seed) {
    std::snprintf(seed_line, sizeof seed_line, "repeat it with KEEL_SEEDS=%" PRIu64 "\n", seed);
    const size_t live = heap.live;
    const std::string problem = test::thrown_by([&] {
      Schedule(seed, coverage).run();
      CHECK_EQ(heap.live, live);
    });
    heap.failing = 0;
    if (!problem.empty()) throw std::runtime_error(problem + "; " + seed_line);
  }
  seed_line[0] = '\0';
  // A short range of other seeds may well have fewer of the rarest case.
  if (is_chosen && last - first < 19999) return;
  size_t number = 0;
  for (const size_t count : {heap.failures,
                             coverage.redeliveries,
                             coverage.full_links,
                             coverage.direct_copies,
                             coverage.served_alone,
                             coverage.flushed,
                             coverage.stats.nudges_sent,
                             coverage.doubtful_puts,
                             coverage.stats.transfers_redone,
                             coverage.stats.injects_dropped,
                             coverage.torn_copies,
                             coverage.cuts_for_buffer,
                             coverage.stats.outages_survived,
                             coverage.stats.path_changes,
                             coverage.stats.packets_replayed,
                             coverage.closings,
                             coverage.pulled_reads,
                             coverage.stats.rails_opened,
                             coverage.stats.rails_failed,
                             coverage.stats.rail_bytes / kLargest,
                             coverage.stats.credit_waits,
                             coverage.stats.credit_overdrafts,
                             coverage.stats.links_released,
                             coverage.stats.peers_lost,
                             coverage.stats.shortage_retries,
                             coverage.stats.links_suspended,
                             coverage.cancelled.unsent,
                             coverage.cancelled.withdrawn,
                             coverage.cancelled.abandoned,
                             coverage.cancelled.by_ending_link})
    if (++number; count < 10)
      throw std::runtime_error(format("case %zu of this list came only %zu times", number, count));
}

#include "inspect/snapshot.h"

#include <cinttypes>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/path_name.h"
#include "inspect/trouble.h"
#include "memory/cache.h"

namespace keel::inspect {
namespace {

using Json = nlohmann::ordered_json;
using State = proto::RequestState;

constexpr size_t kMostShown = 16;
constexpr size_t kMostPeersShown = 32;
// The oldest so many of each queue are compared with each other.
constexpr size_t kMostCompared = 512;

std::string in_hex(uint64_t value) { return format("0x%" PRIx64, value); }

// A queue in brief: its totals, the peers with most in it, and its first entries.
class Summary {
 public:
  template <class Describe>
  void add(const void* peer, size_t size, Describe describe) {
    if (count_++ < kMostShown) entries_.push_back(describe());
    bytes_ += size;
    ++by_peer_[peer];
  }

  template <class Name>
  Json finish(Name name) const {
    std::vector<std::pair<const void*, size_t>> most(std::min<size_t>(by_peer_.size(), 8));
    std::partial_sort_copy(
        by_peer_.begin(), by_peer_.end(), most.begin(), most.end(),
        [](const auto& one, const auto& other) { return one.second > other.second; });
    Json peers = Json::array();
    for (const auto& [peer, count] : most)
      peers.push_back({{"peer", name(peer)}, {"count", count}});
    return {{"count", count_}, {"bytes", bytes_}, {"by_peer", peers}, {"entries", entries_}};
  }

 private:
  size_t count_ = 0;
  size_t bytes_ = 0;
  std::map<const void*, size_t> by_peer_;
  Json entries_ = Json::array();
};

const char* operation_of(const proto::Request& request) {
  const uint64_t flags = request.entry.flags;
  if (request.is_abandoned()) return "cancelled";
  if ((flags & (FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0) return "peer's RMA";
  if ((flags & FI_ATOMIC) != 0) return "atomic";
  if ((flags & FI_RMA) != 0) return (flags & FI_READ) != 0 ? "read" : "write";
  if (flags == 0) return (request.flags & FI_INJECT) != 0 ? "inject" : "completed";
  return (flags & FI_SEND) != 0 ? "send" : "receive";
}

const char* awaited_by(const proto::Request& request) {
  if (!request.peer->is_ready() && request.state != State::awaiting_cts) return "a connection";
  switch (request.state) {
    case State::queued:
      return (request.flags & FI_FENCE) != 0 ? "earlier operations, by its fence"
                                             : "earlier operations, or room in the link";
    case State::awaiting_credit:
      return "credit";
    case State::awaiting_cts:
      return request.kind() == proto::Kind::message ? "a matching receive" : "the peer's answer";
    case State::awaiting_confirmation:
    case State::awaiting_reply:
    case State::awaiting_fin:
      return "the peer's answer";
    case State::assembling:
    case State::awaiting_data:
      return "the peer's data";
    case State::awaiting_device:
      return "a direct transfer";
    default:
      return "room in the link";
  }
}

class Snapshot {
 public:
  Snapshot(core::Worker& worker, Mpi mpi)
      : worker_(worker),
        mpi_(mpi),
        second_(proto::Rx::second_of(worker.protocols().clock.coarse_now())) {}

  void add_to(Json& json) {
    Summary posted;
    Summary unexpected;
    Summary pending;
    for (const bool is_tagged : {true, false}) add_queues(is_tagged, posted, unexpected);
    for (core::PeerEntry& peer : worker_.peers().all())
      peer.each_request([&](const proto::Request& request) {
        pending.add(&static_cast<proto::Peer&>(peer), request.entry.len,
                    [&] { return describe_pending(request); });
      });
    const auto name = [this](const void* peer) { return name_of(peer); };
    json["posted"] = posted.finish(name);
    json["unexpected"] = unexpected.finish(name);
    json["pending"] = pending.finish(name);
    json["peers"] = describe_peers();
    json["rails"] = describe_rails();
    json["causes"] = causes_;
  }

 private:
  std::string name_of(const void* peer) const {
    return peer != nullptr
               ? worker_.peers().describe(*static_cast<proto::Peer*>(const_cast<void*>(peer)))
               : "any";
  }

  // Null unless an MPI has made it, in a way that is known.
  Json meaning_of(bool is_tagged, uint64_t tag, uint64_t ignore = 0) const {
    const std::optional<MpiTag> decoded = MpiTag::decode(mpi_, tag, ignore);
    return is_tagged && decoded ? Json(decoded->text()) : Json();
  }

  void suspect(const std::string& cause) {
    if (causes_.size() < kMostShown && std::ranges::count(causes_, cause) == 0)
      causes_.push_back(cause);
  }

  void add_queues(bool is_tagged, Summary& posted, Summary& unexpected) {
    proto::Rx::Queues& queues = worker_.protocols().rx.queues(is_tagged);
    const auto tag = [&](uint64_t value) { return is_tagged ? Json(in_hex(value)) : Json(); };
    std::vector<match::Pattern> patterns;
    for (const match::Posted& each : queues.posted.all()) {
      const auto& receive = static_cast<const proto::Request&>(each);
      const uint32_t since = receive.seen_at != 0
                                 ? receive.seen_at
                                 : proto::Rx::second_of(worker_.last_seen_at_work());
      if (patterns.size() < kMostCompared) patterns.push_back(each.pattern);
      posted.add(each.pattern.source, receive.data.size(), [&] {
        return Json{{"source", name_of(each.pattern.source)},
                    {"size", receive.data.size()},
                    {"age_s", second_ - since},
                    {"tag", tag(each.pattern.tag)},
                    {"ignore", tag(each.pattern.ignore)},
                    {"mpi", meaning_of(is_tagged, each.pattern.tag, each.pattern.ignore)}};
      });
    }
    size_t compared = 0;
    queues.unexpected.each([&](const match::Unexpected& each) {
      const auto& message = static_cast<const proto::UnexpectedMessage&>(each);
      if (compared++ < kMostCompared)
        find_near_miss(is_tagged ? mpi_ : Mpi::unknown, message, patterns);
      unexpected.add(message.source, message.size, [&] {
        return Json{
            {"source", name_of(message.source)},
            {"size", message.size},
            {"age_s", (second_ - message.seen_at) % (1U << proto::UnexpectedMessage::kSeenAtBits)},
            {"tag", tag(message.tag)},
            {"mpi", meaning_of(is_tagged, message.tag)}};
      });
    });
  }

  // The receive that it misses by the least: by one thing alone, and by the fewest bits of its tag.
  void find_near_miss(Mpi mpi, const match::Unexpected& message,
                      const std::vector<match::Pattern>& patterns) {
    const auto miss_of = [&](const match::Pattern& each) {
      return find_miss(mpi, message.tag, each.tag, each.ignore,
                       each.source == nullptr || each.source == message.source);
    };
    const auto nearest = std::ranges::min_element(patterns, {}, [&](const match::Pattern& each) {
      return std::pair(miss_of(each), std::popcount((each.tag ^ message.tag) & ~each.ignore));
    });
    const Miss miss = nearest != patterns.end() ? miss_of(*nearest) : Miss::far;
    if (miss == Miss::far || causes_.size() == kMostShown / 2) return;
    const std::string wanted = miss == Miss::source ? name_of(nearest->source)
                                                    : tag_text(mpi, nearest->tag, nearest->ignore);
    suspect("a message from " + name_of(message.source) + " with " + tag_text(mpi, message.tag) +
            " misses a receive only by its " + inspect::name_of(miss) + ": that wants " + wanted);
  }

  Json describe_pending(const proto::Request& request) const {
    // A small send that awaits its acknowledgement has not kept its tag.
    const bool has_tag = (request.flags & FI_TAGGED) != 0 && request.state != State::awaiting_reply;
    const bool receives =
        (request.entry.flags & FI_RECV) != 0 || request.state == State::assembling ||
        (request.has_rendezvous() && request.entry.flags == 0 && (request.flags & FI_INJECT) == 0);
    const uint64_t tag = !has_tag ? 0 : receives ? request.entry.tag : request.header.tag;
    return {{"operation", operation_of(request)}, {"peer", name_of(request.peer)},
            {"size", request.entry.len},          {"tag", has_tag ? Json(in_hex(tag)) : Json()},
            {"mpi", meaning_of(has_tag, tag)},    {"waits_for", awaited_by(request)}};
  }

  // Null for a peer that is well.
  const char* note_trouble(core::PeerEntry& peer) {
    const auto say = [&](const char* state, const std::string& cause) {
      suspect(worker_.peers().describe(peer) + cause);
      return state;
    };
    const uint32_t silence = second_ - peer.heard_at;
    switch (trouble_of(peer, second_)) {
      case Trouble::closed:
        return peer.rx.has_directed_receives()
                   ? say("closed", " has closed, and a receive still names it")
                   : nullptr;
      case Trouble::failed:
        return say("failed", " has failed: " + path_of(peer, worker_.address()).reason);
      case Trouble::out_of_reach:
        return say(association::name_of(peer.state),
                   " is out of reach, and is waited for: " + peer.last_obstacle.text());
      case Trouble::no_credit:
        return say("no credit",
                   " gives no credit: it holds too many of our messages that no receive has taken");
      case Trouble::out_of_credit:
        return say("out of credit", " is out of credit: no receive here takes its messages");
      case Trouble::not_reading:
        return say("not reading",
                   format(" has stopped reading: nothing has moved for %u s", silence));
      case Trouble::not_answering:
        return say("not answering", format(" has not answered our call for %u s", silence));
      default:
        return nullptr;
    }
  }

  Json describe_peer(core::PeerEntry& peer, const char* trouble) const {
    const PathReport report = path_of(peer, worker_.address());
    const char* state = peer.failure ? "closed" : association::name_of(peer.state);
    return {{"peer", worker_.peers().describe(peer)},
            {"state", trouble != nullptr ? trouble : state},
            {"path", path_name(report.path)},
            {"reason", report.reason.substr(0, FI_KEEL_TEXT_MAX)}};
  }

  Json describe_rails() const {
    Json entries = Json::array();
    size_t count = 0;
    for (core::PeerEntry& peer : worker_.peers().all()) {
      if (peer.rails() == nullptr) continue;
      for (const association::RailReport& rail : peer.rails()->describe())
        if (rail.bytes != 0 && count++ < kMostPeersShown)
          entries.push_back({{"peer", worker_.peers().describe(peer)},
                             {"route", rail.route},
                             {"bytes", rail.bytes},
                             {"percent", std::lround(100 * rail.share)},
                             {"mbit_per_s", std::lround(8e-6 * rail.bytes_per_second)}});
    }
    return {{"count", count}, {"entries", entries}};
  }

  // Those in trouble come first.
  Json describe_peers() {
    Json entries = Json::array();
    std::vector<core::PeerEntry*> well;
    for (core::PeerEntry& peer : worker_.peers().all()) {
      const char* trouble = note_trouble(peer);
      if (trouble != nullptr && entries.size() < kMostPeersShown)
        entries.push_back(describe_peer(peer, trouble));
      if (trouble == nullptr) well.push_back(&peer);
    }
    std::ranges::sort(well, {}, [&](core::PeerEntry* peer) {
      return std::pair(!peer->is_awaited(), worker_.peers().index_of(*peer));
    });
    for (core::PeerEntry* peer : well)
      if (entries.size() < kMostPeersShown) entries.push_back(describe_peer(*peer, nullptr));
    return {{"count", worker_.peers().size()}, {"entries", entries}};
  }

  core::Worker& worker_;
  const Mpi mpi_;
  const uint32_t second_;
  std::vector<std::string> causes_;
};

}  // namespace

PathReport path_of(const core::PeerEntry& peer, const Address& self) {
  const auto plain = [](fi_keel_path path, std::string reason) {
    return PathReport{path, FI_KEEL_STAGING_RING, std::move(reason)};
  };
  if (peer.failure) return plain(FI_KEEL_PATH_FAILED, peer.failure.text());
  if (peer.is_unreachable) return plain(FI_KEEL_PATH_FAILED, peer.last_obstacle.text());
  // Whoever asks about a first contact wants an answer sooner than the operations give up.
  if (peer.outage() != nullptr && !peer.has_begun() && !peer.outage()->follows_break &&
      peer.last_obstacle)
    return plain(FI_KEEL_PATH_FAILED, peer.last_obstacle.text() + "; operations wait for it");
  if (peer.address.id == self.id) return plain(FI_KEEL_PATH_SELF, "the endpoint itself");
  if (peer.is_ready()) return peer.link->describe();
  return plain(FI_KEEL_PATH_PENDING, peer.last_obstacle
                                         ? "connecting; the last try: " + peer.last_obstacle.text()
                                         : "connecting");
}

std::string snapshot_of(core::Worker& worker, const core::Resources& resources, const Whoami& who,
                        Mpi mpi) {
  Json json{{"host", who.host},
            {"rank", who.rank ? Json(*who.rank) : Json()},
            {"version", KEEL_VERSION},
            {"address", worker.address().text()}};
  Snapshot(worker, mpi).add_to(json);
  Stats stats = worker.stats();
  if (memory::Cache* cache = resources.cache()) stats += cache->counters();
  for (const StatField& field : kStatFields) json["counters"][field.name] = stats.*field.value;
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace keel::inspect

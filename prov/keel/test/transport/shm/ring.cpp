// Rings, and the bounce buffer that several of them share.
#include <deque>
#include <random>

#include "base/handles.h"
#include "client/pattern.h"
#include "fabtests/harness/runner.h"
#include "transport/shm/bulk.h"

namespace keel::shm {

namespace {

// Both ends of one ring. Each packet has the pattern of its own serial number.
struct Pipe {
  explicit Pipe(BounceBuffer& bounce)
      : writer(memory.as<RingSegment>()), reader(memory.as<RingSegment>(), bounce.at(0)) {
    bulk.use(bounce);
  }

  bool write(uint32_t size, uint64_t serial) {
    const bool is_bulk = size >= kSmallestBulk;
    std::byte* payload = is_bulk ? bulk.reserve(writer, size, stream_limit) : writer.reserve(size);
    // An empty ring must take any packet, or else withdraw its offer of larger ones.
    CHECK(payload != nullptr || !unread.empty() || (size > kPacketLimit && stream_limit == 0));
    if (payload == nullptr) return false;
    std::byte bytes[kBouncePacketLimit];
    client::fill_pattern(bytes, size, serial);
    is_bulk ? bulk.fill(payload, {bytes, size}, 0, size) : void(std::memcpy(payload, bytes, size));
    const PacketHeader header{0, 0, {}, 0, serial, 0};
    is_bulk ? bulk.commit(writer, header, size, stats) : writer.commit(header, size);
    unread.emplace_back(size, serial);
    return true;
  }

  void read(size_t most) {
    for (; most > 0 && !unread.empty(); --most, unread.pop_front()) {
      const auto [size, serial] = unread.front();
      Packet packet;
      BulkNote note;
      CHECK(reader.has_packet() && reader.take(packet, note));
      if (serial % 3 == 0) {
        reader.put_back(packet.size, std::exchange(note, {}).staging);
        CHECK(reader.has_packet() && reader.take(packet, note));
      }
      CHECK(packet.header.tag == serial && packet.size == size &&
            client::has_pattern(packet.payload, size, serial));
      reader.release();
    }
    CHECK(reader.has_packet() == !unread.empty());
  }

  Mapping memory = Mapping::anonymous(sizeof(RingSegment));
  RingWriter writer;
  RingReader reader;
  BulkWriter bulk;
  uint32_t stream_limit = 0;
  Stats stats;
  std::deque<std::pair<uint32_t, uint64_t>> unread;
};

struct BounceInMemory {
  Mapping memory = Mapping::anonymous(kBounceBytes);
  BounceBuffer bounce{memory.as<std::byte>()};
};

}  // namespace

TEST(rings_deliver_packets_of_any_size_in_order_whatever_their_staging) {
  BounceInMemory shared;
  Pipe pipes[] = {Pipe(shared.bounce), Pipe(shared.bounce), Pipe(shared.bounce)};
  std::mt19937 random(1);
  size_t times_full = 0;
  size_t above_packet_limit = 0;
  for (uint64_t serial = 0; serial < 40000;) {
    Pipe& pipe = pipes[random() % std::size(pipes)];
    pipe.reader.advise(Advice::of(random()));
    for (size_t burst = random() % 200; burst > 0; --burst) {
      const uint32_t limit = std::max(kPacketLimit, pipe.stream_limit);
      const auto size = static_cast<uint32_t>(random() % ((limit >> random() % 10) + 1));
      if (pipe.write(size, ++serial)) {
        above_packet_limit += size > kPacketLimit ? 1 : 0;
        continue;
      }
      ++times_full;
      break;
    }
    // The first reader is slow enough to be lapped.
    if (&pipe != pipes || random() % 30 == 0) pipe.read(random() % 200);
  }
  CHECK_THAT(times_full, >, 10);
  CHECK_THAT(above_packet_limit, >, 10);
  CHECK_THAT(pipes[1].stats.shm_lane_bytes, >, 2 * kBounceBytes);
}

TEST(what_a_reader_that_was_given_up_has_not_read_stays_in_the_bounce_buffer) {
  // A reader that leaves says so in the ring, and one that is killed cannot.
  for (const auto& [reader_has_gone, has_ended] :
       {std::pair{false, false}, {true, false}, {false, true}}) {
    BounceInMemory shared;
    Pipe given_up(shared.bounce);
    Pipe other(shared.bounce);
    for (Pipe* pipe : {&given_up, &other}) pipe->reader.advise({Staging::bounce});
    uint64_t serial = 0;
    while (given_up.write(kPacketLimit, ++serial)) {
    }
    CHECK_EQ(given_up.stats.shm_lane_bytes, kBounceWindow);
    if (reader_has_gone) given_up.writer.segment()->attention = RingSegment::kReaderGone;
    shared.bounce.forget(given_up.writer, has_ended);
    for (size_t packet = 0; packet < 2 * kBounceBytes / kPacketLimit; ++packet, other.read(1))
      CHECK(other.write(kPacketLimit, ++serial));
    CHECK_EQ(test::thrown_by([&] { given_up.read(SIZE_MAX); }).empty(),
             !reader_has_gone && !has_ended);
  }
}

TEST(a_slot_that_points_outside_the_bounce_buffer_is_refused) {
  BounceInMemory shared;
  const auto is_taken = [&](uint32_t size, const BulkNote& forged) {
    Pipe pipe(shared.bounce);
    pipe.writer.commit({}, size, forged);
    Packet packet;
    BulkNote note;
    return pipe.reader.take(packet, note);
  };
  CHECK(is_taken(2000, {Staging::bounce, kBounceBytes - 2000, 0}));
  CHECK(!is_taken(2000, {Staging::bounce, kBounceBytes - 1999, 0}));
  CHECK(!is_taken(2000, {Staging::bounce, UINT32_MAX, 0}));
  CHECK(!is_taken(2000, {static_cast<Staging>(kStagings), 0, 0}));
  CHECK(is_taken(kBouncePacketLimit, {Staging::bounce, 0, 0}));
  CHECK(!is_taken(kBouncePacketLimit + 1, {Staging::bounce, 0, 0}));
  CHECK(!is_taken(kPacketLimit + 1, {Staging::ring, 0, 0}));
}

TEST(only_a_marked_packet_in_the_ring_is_an_offer) {
  BounceInMemory shared;
  const auto address_in = [&](Staging staging, uint32_t offset) {
    Pipe pipe(shared.bounce);
    pipe.writer.commit({}, 9000, {.staging = staging, .bounce_offset = offset, .offered = 77});
    Packet packet;
    BulkNote note;
    CHECK(pipe.reader.take(packet, note));
    return note.offered;
  };
  CHECK_EQ(address_in(Staging::ring, kOfferSentinel), 77);
  CHECK_EQ(address_in(Staging::ring, 0), 0);
  CHECK_EQ(address_in(Staging::bounce, kOfferSentinel), 0);
}

}  // namespace keel::shm

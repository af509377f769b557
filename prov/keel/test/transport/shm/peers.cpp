// What the transport concludes about another process.
#include <unistd.h>

#include <csignal>
#include <sstream>

#include "client/job.h"
#include "core/worker.h"
#include "fabtests/harness/runner.h"
#include "fabtests/harness/sandbox.h"
#include "transport/shm/driver.h"

namespace keel::shm {

namespace {

struct ShmWorker {
  ShmWorker() : worker(with_shm(resources), {Address::of_new_endpoint(), {}, {}, {1024, false}}) {
    worker.peers().bind(addresses);
  }
  ShmWorker(const ShmWorker&) = delete;
  ShmWorker& operator=(const ShmWorker&) = delete;
  ~ShmWorker() {
    while (!worker.close_step()) {
    }
  }

  static core::Resources& with_shm(core::Resources& resources) {
    resources.drivers.push_back(open_driver({resources.settings, {}}));
    return resources;
  }

  core::Resources resources{false};
  core::AddressTable addresses;
  core::Worker worker;
};

// As a reader would, whose timings favoured it.
void choose_bounce_buffer_in_every_ring() {
  std::istringstream maps(test::read_file("/proc/self/maps"));
  for (std::string line; std::getline(maps, line);)
    if (line.find("keel-ring") != std::string::npos)
      reinterpret_cast<RingSegment*>(std::stoul(line, nullptr, 16))->advice =
          Advice{Staging::bounce}.word();
}

}  // namespace

TEST(bounce_space_that_killed_peers_had_not_read_comes_back) {
  // Together they leave more unread than the buffer holds.
  constexpr size_t kVictims = kBounceBytes / kBounceWindow + 2;
  client::run_job(1 + kVictims, [](client::Rank& rank) {
    ShmWorker own;
    const std::vector<Address> all = rank.gather(own.worker.address());
    if (rank.index != 0) {
      rank.await(0, rank.index);
      rank.kill(rank.index);
    }
    static std::byte bytes[kPacketLimit];
    rank.while_waiting = [&] { own.worker.progress(); };
    for (size_t victim = 1; victim <= kVictims; ++victim) {
      // The last two find space only if the others' has come back.
      if (victim == kVictims - 1)
        rank.wait_until("the deaths", [&] { return own.worker.stats().peers_lost == victim - 1; });
      const fi_addr_t peer = own.addresses.insert(all[victim]);
      own.worker.connect(own.worker.peers().at(peer));
      choose_bounce_buffer_in_every_ring();
      for (size_t sent = 0; sent < kBounceWindow; sent += sizeof bytes)
        CHECK_EQ(own.worker.send(peer, {{bytes, sizeof bytes}, 0, 0, nullptr, FI_TAGGED}), 0);
      CHECK_EQ(own.worker.stats().shm_lane_bytes, victim * kBounceWindow);
      rank.reach(victim);
    }
  });
}

TEST(a_revoked_writer_is_waited_for_unless_it_is_stopped) {
  const Mapping memory = Mapping::anonymous(sizeof(RingSegment));
  RingSegment& segment = *memory.as<RingSegment>();
  WriteGuards guards;
  const uint64_t key = guards.open(segment);
  WriteGuard& guard = WriteGuards::guard_of(segment, key);
  guard.state = key | kWriting;
  guard.size = 1;
  guards.revoke_all(segment);
  guards.release(segment, key);
  CHECK(guards.has_writer(segment) && guard.size == 0);
  guard.state = 0;
  CHECK(!guards.has_writer(segment));

  client::run_job(2, [](client::Rank& rank) {
    rank.barrier();
    if (rank.index == 1) return rank.await(0, 1);
    CHECK(!is_stopped(rank.pid_of(1)));
    kill(rank.pid_of(1), SIGSTOP);
    rank.wait_until("the stop", [&] { return is_stopped(rank.pid_of(1)); });
    kill(rank.pid_of(1), SIGCONT);
    rank.reach(1);
  });
}

}  // namespace keel::shm

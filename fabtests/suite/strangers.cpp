// Callers that were not given an address, and users who share a peer.
#include <unistd.h>

#include <bit>
#include <fstream>

#include "fabtests/harness/nic.h"
#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// Whether any of keel's shared memory in this process has those bytes.
bool can_see(const void* bytes, size_t size) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* start = nullptr;
    void* end = nullptr;
    if (line.find("memfd:keel-") == std::string::npos) continue;
    CHECK_EQ(std::sscanf(line.c_str(), "%p-%p", &start, &end), 2);
    if (memmem(start, static_cast<char*>(end) - static_cast<char*>(start), bytes, size) != nullptr)
      return true;
  }
  return false;
}

}  // namespace

TEST_IN(kAll, a_caller_needs_the_secret_of_the_address) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const Name name = rank.gather(endpoint.name())[1];
    if (rank.index == 0) {
      // All that a log line gives away.
      const std::string text = text_of(endpoint, name);
      CHECK_HAS(text, "#");
      Endpoint intruder;
      expect_failure(intruder, insert_text(intruder, text.substr(0, text.find('#'))), FI_EACCES,
                     "lacks the secret");
    }
    rank.barrier();
    if (on_tcp()) CHECK_EQ(endpoint.counter("tcp_refused_calls"), rank.index);
    CHECK_EQ(endpoint.counter("peers_connected") + endpoint.counter("messages_received"), 0);
    rank.barrier();
    exercise(endpoint, 1 - rank.index, large(kMiB, 64 * kKiB));
    rank.barrier();
  });
}

TEST_IN(kVerbs | kTcp, a_caller_that_knows_only_the_ip_address_and_port_is_refused) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const std::string text = text_of(endpoint, rank.gather(endpoint.name())[1]);
    const std::string port = std::to_string(rank.gather(port_of(endpoint))[1]);
    const size_t ip = text.rfind('/') + 1;
    if (rank.index == 0)
      expect_failure(
          endpoint,
          insert_text(endpoint, text.substr(ip, text.find_first_of(",#") - ip), port.c_str()),
          FI_EACCES, "lacks the secret");
    rank.barrier();
    CHECK_EQ(endpoint.counter("peers_connected") + endpoint.counter("messages_received"), 0);
  });
}

// The first request of a call only earns a challenge, and the second answers that.
TEST_IN(kVerbs, a_recorded_connection_request_does_not_work_twice) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const Name callee = rank.gather(endpoint.name())[1];
    std::vector<std::byte> recorded;
    nic.on_request = [&](std::span<std::byte> data) { recorded.assign(data.begin(), data.end()); };
    fi_addr_t peer = 1;
    rank.index == 0 ? endpoint.send_now(peer, nullptr, 0)
                    : endpoint.receive_now(FI_ADDR_UNSPEC, nullptr, 0);
    if (rank.index == 0) check(fi_av_remove(endpoint.vector(), &peer, 1, 0), "fi_av_remove");
    rank.wait_until("the release", [&] { return endpoint.counter("links_released") == 1; });
    rank.barrier();
    if (rank.index == 0) {
      size_t replays = 0;
      nic.on_request = [&](std::span<std::byte> data) {
        std::ranges::copy(recorded, data.begin());
        ++replays;
      };
      Request request;
      endpoint.send(endpoint.insert(callee), nullptr, 0, 0, request);
      rank.wait_until("the refusals", [&] { return request.done || replays >= 3; });
      CHECK(replays > 0 && (!request.done || request.error != 0));
      nic.on_request = nullptr;
      rank.while_waiting = nullptr;
    }
    rank.barrier();
    CHECK(endpoint.counter("peers_connected") == 1 &&
          endpoint.counter("messages_received") == rank.index);
    rank.barrier();
  });
}

TEST_IN(kAll, keys_that_keel_chooses_differ_in_many_bits) {
  for (const int mode : {0, int{FI_MR_VIRT_ADDR}}) {
    run(1, with_mr_mode(mode | FI_MR_PROV_KEY | FI_MR_ALLOCATED), [](Rank&, Endpoint& endpoint) {
      const HugeBuffer buffer(4 * kKiB);
      std::vector<Owned<fid_mr>> regions;
      Window first{};
      uint64_t changed = 0;
      for (int i = 0; i < 32; ++i) {
        Window window{};
        regions.push_back(endpoint.open_region(buffer.data, buffer.size, FI_REMOTE_READ, window));
        if (i == 0) first = window;
        changed |= window.key ^ first.key;
      }
      // The device chooses an rkey's 32 bits, and the 16 above those are keel's.
      CHECK_THAT(std::popcount(changed), >=, on_verbs() ? 24 : 48);
      CHECK((changed >> 32 & 0xffff) != 0);
    });
  }
}

TEST_IN(kAll, a_file_gives_an_auth_key_to_a_program_that_has_none) {
  const TemporaryDirectory directory;
  write_file(directory.path + "/right", "\xef\xbb\xbfopen sesame\r\n");
  write_file(directory.path + "/wrong", "open barley");
  for (const std::string file : {"right", "wrong"}) {
    run(2, [&](Rank& rank) {
      // A program's own key comes first.
      setenv("FI_KEEL_AUTH_KEY_FILE",
             (directory.path + "/" + (rank.index == 0 ? file : "wrong")).c_str(), 1);
      Endpoint endpoint(with_auth_key(rank.index == 0 ? nullptr : "open sesame"));
      join(rank, endpoint);
      file == "right" ? greet(endpoint, 1 - rank.index)
                      : expect_failure(endpoint, 1 - rank.index, FI_EKEYREJECTED, "auth_key");
      rank.barrier();
    });
  }
}

TEST_IN(kShm, a_key_file_that_gives_no_key_is_an_error) {
  const TemporaryDirectory directory;
  write_file(directory.path + "/empty", "\n");
  for (const auto& each : {std::pair("/empty", "it is empty"), {"/absent", "No such file"}}) {
    run(1, [&](Rank&) {
      setenv("FI_KEEL_AUTH_KEY_FILE", (directory.path + each.first).c_str(), 1);
      const CapturedErrors said;
      CHECK(!thrown_by([] { Endpoint(); }).empty());
      CHECK_HAS(said.text(), std::string("gives no key: ") + each.second);
    });
  }
}

// Rank 0 sends to rank 1 through all the memory that it shares, and rank 2 is its peer too.
TEST_IN(kContainers, no_user_sees_payload_that_is_meant_for_another) {
  const Setting copied("FI_KEEL_SINGLE_COPY", "off");
  for (const size_t other_user : {1, 2}) {
    run(3, [&](Rank& rank) {
      become_user(some_user() + (rank.index == other_user ? 1 : 0));
      Endpoint endpoint(with_auth_key("key"));
      join(rank, endpoint);
      for (const size_t peer : {1, 2})
        if (rank.index == 0 || rank.index == peer) greet(endpoint, rank.index == 0 ? peer : 0);
      std::vector bytes(kMiB, std::byte{0x5a});
      for (int round = 0; round < 100 && rank.index != 2; ++round)
        rank.index == 0 ? endpoint.send_now(1, bytes.data(), kMiB)
                        : endpoint.receive_now(0, bytes.data(), kMiB);
      rank.barrier();
      CHECK_EQ(can_see(bytes.data(), 256), rank.index != 2);
      rank.barrier();
    });
  }
}

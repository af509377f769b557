// Endpoints that close or exit, and addresses that are removed.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "fabtests/suite/suite.h"

using namespace keel::test;
using std::chrono::milliseconds;

namespace {

// More than the receiver's credit.
constexpr size_t kInjects = 400;

void inject_beyond_credit(Endpoint& endpoint, fi_addr_t to) {
  for (size_t i = 0; i < kInjects; ++i) endpoint.inject(to, Bytes(4 * kKiB, i).data(), 4 * kKiB, i);
}

void receive_injects(Endpoint& endpoint, fi_addr_t from) {
  Bytes bytes(4 * kKiB, 0);
  for (size_t i = 0; i < kInjects; ++i) {
    endpoint.receive_now(from, bytes.data(), bytes.size(), i);
    CHECK(bytes.has(i));
  }
}

int peek(Endpoint& endpoint, fi_addr_t from) {
  Request request;
  const fi_msg_tagged message{nullptr, nullptr, 0, from, 7, 0, &request, 0};
  endpoint.start("fi_trecvmsg", request,
                 [&] { return fi_trecvmsg(endpoint.get(), &message, FI_PEEK); });
  return endpoint.outcome(request);
}

}  // namespace

TEST_IN(kAll, a_peer_that_has_closed_fails_sends_but_no_receive) {
  const Setting silent = no_async_progress();
  enum Contact { kBothWays, kUnanswered, kNone };
  for (const Contact contact : {kBothWays, kUnanswered, kNone}) {
    run(2, [&](Rank& rank) {
      Endpoint endpoint;
      join(rank, endpoint);
      rank.while_waiting = nullptr;
      rank.barrier();
      if (contact == kBothWays) greet(endpoint, 1 - rank.index);
      if (rank.index == 1) return rank.await(0, 1);
      if (contact == kUnanswered) {
        fi_keel_peer peer{sizeof peer, {}, {}, {}};
        check(endpoint.extension().peer(endpoint.get(), 1, &peer), "peer");
      }
      Request early;
      endpoint.receive(1, nullptr, 0, 0, early);
      rank.reach(1);
      rank.await_end(1);
      rank.while_waiting = [&] { endpoint.poll(); };
      rank.wait_until("the peer to be missed", [&] { return endpoint.counter("peers_lost") == 1; });
      Request late;
      endpoint.receive(1, nullptr, 0, 0, late);
      CHECK(peek(endpoint, 1) == FI_ENOMSG && !early.done && !late.done);

      Request sent;
      endpoint.send(1, nullptr, 0, 0, sent);
      CHECK(endpoint.outcome(sent) != 0);
      CHECK_HAS(sent.error_text, "closed");
      // Over a network, a peer that left before the first connection looks like one that died.
      if (!on_shm() && contact != kBothWays) return CHECK(endpoint.outcome(early) != 0);
      CHECK(peek(endpoint, 1) == FI_ENOMSG && !early.done && !late.done);
      check(fi_cancel(&endpoint.get()->fid, &early), "fi_cancel");
      CHECK_EQ(endpoint.outcome(early), FI_ECANCELED);
    });
  }
}

TEST_IN(kShm, a_peer_that_died_before_any_contact_is_not_taken_for_closed) {
  run(3, [](Rank& rank) {
    if (rank.index == 2) {
      rank.gather(Name());
      rank.await_end(1);
      // Opening an endpoint sweeps up the files of dead ones.
      const Endpoint newcomer;
      return;
    }
    Endpoint endpoint;
    const Name victim = rank.gather(endpoint.name())[1];
    if (rank.index == 1) rank.kill(1);
    rank.await_end(2);
    Request request;
    endpoint.receive(endpoint.insert(victim), nullptr, 0, 0, request);
    CHECK_EQ(endpoint.outcome(request), FI_ECONNREFUSED);
  });
}

TEST_IN(kAll, injects_arrive_though_their_sender_exits_without_closing) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    if (rank.index == 0) {
      inject_beyond_credit(endpoint, 1);
      std::exit(0);
    }
    rank.await_end(0);
    // What has reached our device may not have been polled yet.
    rank.wait_until("the payloads",
                    [&] { return endpoint.counter("unexpected_bytes") >= kInjects * 4 * kKiB; });
    CHECK_THAT(endpoint.counter("unexpected_bytes"), ==, kInjects * 4 * kKiB);
    receive_injects(endpoint, 0);
  });
}

// As under an MPI, after MPI_Request_free. The receiver makes no call until its sender has gone.
TEST_IN(kAll, unfinished_sends_outlive_the_close_of_their_sender) {
  for (const bool have_met : {true, false}) {
    run(2, [&](Rank& rank) {
      Endpoint endpoint;
      join(rank, endpoint);
      if (have_met) greet(endpoint, 1 - rank.index);
      rank.while_waiting = nullptr;
      rank.barrier();
      const size_t sizes[] = {large(4 * kMiB, 256 * kKiB), 8, 200 * kKiB};
      std::vector<Bytes> buffers;
      for (const size_t size : sizes) buffers.emplace_back(size, rank.index == 0 ? size : 0);
      Request requests[std::size(sizes)];
      if (rank.index == 0) {
        for (size_t i = 0; i < buffers.size(); ++i)
          send_with(endpoint, 1, buffers[i].data(), sizes[i], i, requests[i],
                    i == 1 ? FI_MATCH_COMPLETE : 0);
        endpoint.close();
        for (Bytes& bytes : buffers) fill_pattern(bytes.data(), bytes.size(), 0);
        return rank.reach(1);
      }
      rank.await(0, 1);
      CHECK_EQ(endpoint.counter("unexpected_bytes"), sizes[0] + sizes[2]);
      for (size_t i = buffers.size(); i-- > 0;) {
        endpoint.receive_now(0, buffers[i].data(), sizes[i], i);
        CHECK(buffers[i].has(sizes[i]));
      }
    });
  }
}

TEST_IN(kAll, a_send_whose_buffer_is_unmapped_ends_with_the_close) {
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    greet(endpoint, 1 - rank.index);
    Request request;
    if (rank.index == 0) {
      {
        const HugeBuffer buffer(kMiB);
        endpoint.send(1, buffer.data, kMiB, 0, request);
        rank.await(1, 1);
        rank.while_waiting = nullptr;
      }
      return endpoint.close();
    }
    probe(endpoint, 0, 0, request);
    rank.reach(1);
    rank.wait_until("the peer to be missed", [&] { return endpoint.counter("peers_lost") == 1; });
    Bytes bytes(kMiB, 0);
    endpoint.receive(0, bytes.data(), kMiB, 0, request);
    CHECK_EQ(endpoint.outcome(request), FI_ESHUTDOWN);
  });
}

TEST_IN(kShm | kSleeps, a_close_that_waits_says_for_whom_and_holds_up_no_other_endpoint) {
  const Setting silent = no_async_progress();
  const TemporaryDirectory directory;
  Options options;
  options.adjust_hints = [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; };
  run(3, options, [&](Rank& rank, Endpoint& endpoint) {
    if (rank.index != 0) {
      const fi_addr_t closer = endpoint.insert(rank.gather(Name())[0]);
      if (rank.index == 2) return greet(endpoint, 0);
      rank.await(0, 1);
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.reach(1);
      rank.await(0, 2);
      rank.while_waiting = polling;
      Bytes bytes(kMiB, 0);
      endpoint.receive_now(closer, bytes.data(), bytes.size());
      return CHECK(bytes.has(1));
    }
    const std::string log = directory.path + "/stderr";
    CHECK(std::freopen(log.c_str(), "w", stderr) != nullptr &&
          std::setvbuf(stderr, nullptr, _IONBF, 0) == 0);
    Endpoint closer(endpoint, {});
    rank.gather(closer.name());
    size_t size = sizeof(Name);
    Name stalled{};
    check(fi_av_lookup(endpoint.vector(), 1, &stalled, &size), "fi_av_lookup");
    const Bytes bytes(kMiB, 1);
    Request request;
    closer.send(closer.insert(stalled), bytes.data(), bytes.size(), 0, request);
    rank.reach(1);
    rank.await(1, 1);

    std::atomic<bool> has_closed = false;
    const std::jthread closing([&] { closer.close(), has_closed = true; });
    rank.wait_until("the explanation", [&] { return read_file(log).ends_with("\n"); });
    const std::string address = text_of(endpoint, stalled);
    // The peer's PID stands between these two parts only if the peer polled in time to send it.
    CHECK_HAS(read_file(log), "waiting for peer 0 ");
    CHECK_HAS(read_file(log), " at " + address.substr(0, address.find('#')) + ", ");
    greet(endpoint, 2);
    const Endpoint another(endpoint, {});
    CHECK(!has_closed);
    rank.reach(2);
  });
}

// The target of a read writes into the initiator. Here its own memory makes it stall in the kernel,
// which has pinned the initiator's pages by then.
TEST_IN(kContainers | kSleeps, closing_waits_for_a_peer_that_is_stalled_inside_a_write) {
  run(2, [](Rank& rank) {
    setenv("FI_KEEL_SINGLE_COPY", "on", 1);
    Endpoint endpoint;
    join(rank, endpoint);
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    const HugeBuffer buffer(256 * kKiB);
    Window own{};
    const auto region = endpoint.open_region(buffer.data, buffer.size, FI_REMOTE_READ, own);
    const auto fd = static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC));
    uffdio_api api{UFFD_API, 0, 0};
    uffdio_register watch{
        {reinterpret_cast<uintptr_t>(buffer.data), buffer.size}, UFFDIO_REGISTER_MODE_MISSING, 0};
    CHECK(rank.index == 0 ||
          (ioctl(fd, UFFDIO_API, &api) == 0 && ioctl(fd, UFFDIO_REGISTER, &watch) == 0));

    if (rank.index == 1) {
      const std::jthread pager([&] {
        uffd_msg fault{};
        if (read(fd, &fault, sizeof fault) == sizeof fault) rank.reach(1);
        std::this_thread::sleep_for(milliseconds(2500));
        close(fd);
      });
      // This polls, and so may already serve the read. The pager must be there by then.
      rank.gather(own);
      rank.await(0, 1);
      return rank.reach(2);
    }
    Request request;
    endpoint.read(1, buffer.data, buffer.size, rank.gather(own)[1], request);
    rank.await(1, 1);
    rank.while_waiting = nullptr;
    endpoint.close();
    fill_pattern(buffer.data, buffer.size, 7);
    rank.reach(1);
    rank.await(1, 2);
    CHECK(has_pattern(buffer.data, buffer.size, 7));
  });
}

TEST_IN(kAll, removing_an_address_releases_its_link_and_either_side_can_open_another) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const Name theirs = rank.gather(endpoint.name())[1 - rank.index];
    fi_addr_t peer = 1 - rank.index;
    greet(endpoint, peer);
    // First one side removes the other, and then both do.
    for (uint64_t round = 1; round <= 3; ++round) {
      const bool removes = rank.index == 0 || round == 3;
      if (removes) check(fi_av_remove(endpoint.vector(), &peer, 1, 0), "fi_av_remove");
      rank.wait_until("the release", [&] { return endpoint.counter("links_released") == round; });
      CHECK(read_file("/proc/self/maps").find("keel-ring") == std::string::npos);
      rank.barrier();
      uint64_t value = round;
      if (round == 1)
        rank.index == 1 ? endpoint.send_now(peer, &value, sizeof value)
                        : endpoint.receive_now(FI_ADDR_UNSPEC, &(value = 0), sizeof value);
      if (removes) peer = endpoint.insert(theirs);
      exercise(endpoint, peer, 100 * kKiB);
      CHECK(value == round && endpoint.counter("peers_connected") == round + 1 &&
            endpoint.counter("peers_lost") == 0);
      rank.barrier();
    }
  });
}

TEST_IN(kShm | kSleeps, messages_on_a_reopened_link_outlive_a_sender_that_closes) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    const Name theirs = rank.gather(endpoint.name())[1 - rank.index];
    greet(endpoint, 1 - rank.index);
    rank.while_waiting = nullptr;
    uint64_t value = 42;
    if (rank.index == 0) {
      fi_addr_t peer = 1;
      check(fi_av_remove(endpoint.vector(), &peer, 1, 0), "fi_av_remove");
      // The two poll in turns, so that rank 1 is not there when the link ends.
      for (uint64_t turn = 1; endpoint.counter("links_released") == 0; ++turn) {
        CHECK_THAT(turn, <, 50);
        rank.reach(turn);
        rank.await(1, turn);
        poll_for(endpoint, milliseconds(250));
      }
      endpoint.inject(endpoint.insert(theirs), &value, sizeof value, 0);
      return rank.reach(UINT64_MAX);
    }
    for (uint64_t turn = 1; rank.await(0, turn), rank.step_of(0) != UINT64_MAX; ++turn) {
      poll_for(endpoint, milliseconds(250));
      rank.reach(turn);
    }
    rank.await_end(0);
    endpoint.receive_now(0, &(value = 0), sizeof value);
    CHECK(value == 42 && endpoint.counter("links_released") == 1);
  });
}

TEST_IN(kVerbs, a_peer_that_closes_just_after_accepting_is_not_taken_for_dead) {
  const Setting silent = no_async_progress();
  run(2, [](Rank& rank) {
    Endpoint endpoint;
    join(rank, endpoint);
    rank.while_waiting = nullptr;
    rank.barrier();
    // The two poll in turns, so that rank 1 closes without having heard that the link is up.
    if (rank.index == 1) {
      for (uint64_t turn = 1; rank.await(0, turn), rank.step_of(0) != UINT64_MAX; ++turn) {
        poll_for(endpoint, milliseconds(200));
        rank.reach(turn);
      }
      return CHECK_EQ(endpoint.counter("peers_connected"), 0);
    }
    Request request;
    endpoint.receive(1, nullptr, 0, 0, request);
    for (uint64_t turn = 1;
         poll_for(endpoint, milliseconds(200)), endpoint.counter("verbs_work_requests") == 0;
         ++turn) {
      CHECK_THAT(turn, <, 100);
      rank.reach(turn);
      rank.await(1, turn);
    }
    rank.reach(UINT64_MAX);
    rank.while_waiting = [&] { endpoint.poll(); };
    rank.wait_until("the peer to be missed", [&] { return endpoint.counter("peers_lost") == 1; });
    CHECK(peek(endpoint, 1) == FI_ENOMSG && !request.done);
  });
}

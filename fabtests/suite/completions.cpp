// Completion levels, counters, and waits that sleep.
#include <poll.h>

#include <atomic>

#include "fabtests/suite/suite.h"

using namespace keel::test;
using std::chrono::milliseconds;

namespace {

Options sleeping() {
  Options options;
  options.wait_object = FI_WAIT_FD;
  options.adjust_hints = [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; };
  return options;
}

// Waits until that process has been seen asleep, which a process that spins never is.
void await_sleep(Rank& rank, size_t other) {
  const std::string path = "/proc/" + std::to_string(rank.pid_of(other)) + "/stat";
  rank.wait_until("the other rank to sleep",
                  [&] { return read_file(path).find(") S ") != std::string::npos; });
}

}  // namespace

TEST_IN(kAll, each_completion_level_waits_for_what_it_promises) {
  const Setting silent = no_async_progress();
  run_pair([](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    char letter = 0;
    if (rank.index == 1) {
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.reach(1);
      rank.await(0, 1);
      rank.while_waiting = polling;
      rank.await(0, 2);
      for (uint64_t tag = 0; tag < 4; ++tag) endpoint.receive_now(0, &letter, 1, tag);
      return;
    }
    rank.await(1, 1);
    Request requests[4];
    uint64_t tag = 0;
    for (const uint64_t level :
         {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE}) {
      send_with(endpoint, 1, &letter, 1, tag, requests[tag], level);
      ++tag;
    }
    endpoint.wait(requests[1]);
    poll_for(endpoint, milliseconds(50));
    CHECK(requests[0].done && !requests[2].done && !requests[3].done);
    rank.reach(1);
    endpoint.wait(requests[2]);
    poll_for(endpoint, milliseconds(50));
    CHECK(!requests[3].done);
    rank.reach(2);
    endpoint.wait(requests[3]);
  });
}

TEST_IN(kAll, counters_see_what_selective_completion_leaves_out) {
  run(2, [](Rank& rank) {
    Owned<fid_cntr> messages;
    Owned<fid_cntr> accesses;
    Options options;
    options.queue_flags = FI_SELECTIVE_COMPLETION;
    options.before_enable = [&](Endpoint& endpoint) {
      messages = open_counter(endpoint);
      accesses = open_counter(endpoint, FI_WAIT_NONE);
      check(fi_ep_bind(endpoint.get(), &messages->fid, FI_SEND | FI_RECV), "fi_ep_bind");
      check(fi_ep_bind(endpoint.get(), &accesses->fid, FI_READ | FI_WRITE), "fi_ep_bind");
    };
    Endpoint endpoint(options);
    join(rank, endpoint);
    const fi_addr_t peer = 1 - rank.index;
    const Shared shared(rank, endpoint, 100 * kKiB, 1);
    Bytes bytes[] = {{100 * kKiB, 0}, {100 * kKiB, 0}, {100 * kKiB, 2}};
    Request silent;
    Request reported;
    endpoint.receive(peer, bytes[0].data(), bytes[0].size(), 0, silent);
    endpoint.send(peer, bytes[2].data(), bytes[2].size(), 0, silent);
    send_with(endpoint, peer, nullptr, 0, 1, reported, FI_COMPLETION);
    endpoint.read(peer, bytes[1].data(), bytes[1].size(), shared.at(peer), silent);
    endpoint.retry("fi_inject_write", [&] {
      return fi_inject_write(endpoint.get(), shared.bytes.data(), 8, peer, shared.at(peer).address,
                             shared.at(peer).key);
    });
    CHECK(fi_cntr_wait(messages.get(), 3, 60000) == 0 &&
          fi_cntr_wait(accesses.get(), 2, 60000) == 0);
    CHECK(bytes[0].has(2) && bytes[1].has(1));
    CHECK_EQ(fi_cntr_wait(accesses.get(), 3, 0), -FI_ETIMEDOUT);
    rank.barrier();
    endpoint.wait(reported);
    CHECK(!silent.done && fi_cntr_read(messages.get()) == 3);

    // A failure is reported even so.
    endpoint.read(peer, bytes[1].data(), 8, {0, 0}, silent);
    CHECK_EQ(fi_cntr_wait(accesses.get(), 3, 60000), -FI_EAVAIL);
    CHECK(endpoint.outcome(silent) == FI_EKEYREJECTED && fi_cntr_readerr(accesses.get()) == 1);
    rank.barrier();
    endpoint.close();
    messages.reset();
    accesses.reset();
  });
}

TEST_IN(kAll, a_blocking_read_sleeps_and_is_woken) {
  run(2, sleeping(), [](Rank& rank, Endpoint& endpoint) {
    // The first also has to make the connection; the last fills the ring many times over.
    uint64_t step = 0;
    for (const size_t size : {size_t{8}, size_t{8}, 2 * kMiB}) {
      Bytes bytes(size, rank.index);
      Request request;
      if (++step; rank.index == 0) {
        rank.await(1, step);
        await_sleep(rank, 1);
        endpoint.send(1, bytes.data(), size, 0, request);
      } else {
        endpoint.receive(FI_ADDR_UNSPEC, bytes.data(), size, 0, request);
        rank.reach(step);
      }
      fi_cq_tagged_entry entry;
      CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 60000), 1);
      CHECK(entry.op_context == &request && bytes.has(0));
    }
    fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 10), -FI_EAGAIN);
  });
}

TEST_IN(kContainers, a_blocking_read_returns_a_message_that_it_had_to_fetch_itself) {
  const Setting silent = no_async_progress();
  run(2, sleeping(), [](Rank& rank, Endpoint& endpoint) {
    CHECK_EQ(endpoint.path(1 - rank.index).path, FI_KEEL_PATH_SINGLE_COPY);
    rank.barrier();
    rank.while_waiting = nullptr;
    // The first is pipelined, and its sender makes no call until it has arrived.
    Bytes bytes(64 * kMiB, rank.index);
    Request request;
    if (rank.index == 0) {
      endpoint.send(1, bytes.data(), bytes.size(), 0, request);
      rank.await(1, 1);
      return endpoint.wait(request);
    }
    endpoint.receive(0, bytes.data(), bytes.size(), 0, request);
    fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 20000), 1);
    CHECK(bytes.has(0) && direct_bytes(endpoint) > 0);
    rank.reach(1);
  });
}

TEST_IN(kShm, a_thread_that_slept_before_any_peer_notices_a_dead_one) {
  run(2, [](Rank& rank) {
    Endpoint endpoint(sleeping());
    const fi_addr_t peer = endpoint.insert(rank.gather(endpoint.name())[1 - rank.index]);
    if (rank.index == 1) rank.kill(1);
    rank.await_end(1);
    const std::jthread poster([&] {
      await_sleep(rank, 0);
      fi_trecv(endpoint.get(), nullptr, 0, nullptr, peer, 0, 0, nullptr);
    });
    fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 20000), -FI_EAVAIL);
  });
}

TEST_IN(kAll, the_wait_descriptor_becomes_readable_for_a_message) {
  run(2, sleeping(), [](Rank& rank, Endpoint& endpoint) {
    greet(endpoint, 1 - rank.index);
    char letter = 0;
    // The endpoint's own timer also makes it readable, so the timer must not be what did it:
    // here the wait is over as soon as the sender has finished.
    for (uint64_t step = 1; step <= 10; ++step) {
      if (rank.index == 0) {
        Request request;
        rank.await(1, step);
        send_with(endpoint, 1, &letter, 1, 0, request, FI_TRANSMIT_COMPLETE);
        endpoint.wait(request);
        rank.reach(step);
        continue;
      }
      Request request;
      endpoint.receive(0, &letter, 1, 0, request);
      pollfd descriptor{-1, POLLIN, 0};
      fid* queue = &endpoint.queue()->fid;
      check(fi_control(queue, FI_GETWAIT, &descriptor.fd), "FI_GETWAIT");
      rank.wait_until("fi_trywait", [&] { return fi_trywait(endpoint.fabric(), &queue, 1) == 0; });
      const auto polling = std::exchange(rank.while_waiting, nullptr);
      rank.reach(step);
      rank.await(0, step);
      rank.while_waiting = polling;
      CHECK_EQ(poll(&descriptor, 1, on_shm() ? 0 : 60000), 1);
      CHECK_EQ(fi_trywait(endpoint.fabric(), &queue, 1), -FI_EAGAIN);
      endpoint.wait(request);
    }
  });
}

TEST_IN(kAll, a_counter_that_only_a_region_has_can_be_slept_on) {
  Options options;
  options.caps |= FI_RMA_EVENT;
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    auto counter = open_counter(endpoint, FI_WAIT_FD);
    const Shared shared(rank, endpoint, 8, 1);
    check(fi_mr_bind(shared.region.get(), &counter->fid, FI_REMOTE_WRITE), "fi_mr_bind");
    greet(endpoint, 1 - rank.index);
    if (rank.index == 0) {
      rank.await(1, 1);
      const Bytes bytes(8, 2);
      Request request;
      endpoint.write(1, bytes.data(), 8, shared.at(1), request);
      return endpoint.wait(request);
    }
    fid* handle = &counter->fid;
    pollfd descriptor{-1, POLLIN, 0};
    check(fi_control(handle, FI_GETWAIT, &descriptor.fd), "FI_GETWAIT");
    rank.wait_until("fi_trywait", [&] { return fi_trywait(endpoint.fabric(), &handle, 1) == 0; });
    rank.reach(1);
    CHECK_EQ(poll(&descriptor, 1, 60000), 1);
    CHECK(fi_cntr_wait(counter.get(), 1, 60000) == 0 && shared.bytes.has(2));
  });
}

TEST_IN(kShm | kTcp, other_threads_end_blocking_waits) {
  run(1, sleeping(), [](Rank& rank, Endpoint& endpoint) {
    const auto counter = open_counter(endpoint);
    rank.while_waiting = nullptr;
    std::jthread other([&] {
      await_sleep(rank, 0);
      fi_cq_signal(endpoint.queue());
      rank.await(0, 1);
      await_sleep(rank, 0);
      fi_cntr_add(counter.get(), 5);
    });
    fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, -1), -FI_EAGAIN);
    rank.reach(1);
    CHECK_EQ(fi_cntr_wait(counter.get(), 5, 60000), 0);
  });
}

TEST_IN(kAll, automatic_progress_serves_a_target_that_makes_no_calls) {
  Options options;
  options.adjust_hints = [](fi_info& hints) {
    hints.domain_attr->data_progress = FI_PROGRESS_AUTO;
  };
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    rank.while_waiting = nullptr;
    const Shared shared(rank, endpoint, kMiB, 1);
    for (const size_t size : {size_t{8}, kMiB}) {
      if (rank.index == 1) break;
      Bytes bytes(size, 0);
      Request request;
      endpoint.read(1, bytes.data(), size, shared.at(1), request);
      endpoint.wait(request);
      CHECK(bytes.has(1));
    }
    rank.barrier();
  });
}

TEST_IN(kShm, each_queue_format_gets_entries_of_its_own_size) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    for (const auto& [format, size] : {std::pair{FI_CQ_FORMAT_CONTEXT, sizeof(fi_cq_entry)},
                                       {FI_CQ_FORMAT_MSG, sizeof(fi_cq_msg_entry)},
                                       {FI_CQ_FORMAT_DATA, sizeof(fi_cq_data_entry)},
                                       {FI_CQ_FORMAT_TAGGED, sizeof(fi_cq_tagged_entry)}}) {
      Options options;
      options.format = format;
      const Endpoint sibling(endpoint, options);
      const fi_addr_t self = sibling.insert(sibling.name());
      char contexts[2];
      for (char& context : contexts)
        check(fi_send(sibling.get(), nullptr, 0, nullptr, self, &context), "fi_send");
      void* words[16] = {};
      CHECK_EQ(fi_cq_read(sibling.queue(), words, 2), 2);
      CHECK(words[0] == &contexts[0] && words[size / sizeof(void*)] == &contexts[1] &&
            words[2 * size / sizeof(void*)] == nullptr);
    }
  });
}

TEST_IN(kShm, an_event_queue_returns_what_was_written) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    fi_eq_attr attributes{};
    attributes.flags = FI_WRITE;
    attributes.wait_obj = FI_WAIT_FD;
    const auto queue = opened<fid_eq>("fi_eq_open", [&](fid_eq** object) {
      return fi_eq_open(endpoint.fabric(), &attributes, object, nullptr);
    });
    fi_eq_entry entry{nullptr, nullptr, 77};
    uint32_t event = 9;
    CHECK_EQ(fi_eq_sread(queue.get(), &event, &entry, sizeof entry, 5, 0), -FI_EAGAIN);
    CHECK_EQ(fi_eq_write(queue.get(), FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
    for (const uint64_t flags : {FI_PEEK, 0ULL}) {
      entry.data = 0;
      CHECK_EQ(fi_eq_read(queue.get(), &event, &entry, sizeof entry, flags), sizeof entry);
      CHECK(event == FI_NOTIFY && entry.data == 77);
    }
    CHECK_EQ(fi_eq_read(queue.get(), &event, &entry, sizeof entry, 0), -FI_EAGAIN);
  });
}

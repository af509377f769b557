// Matching: sources, probes, cancelling and shared buffers.
#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kAll, receives_name_their_source_and_wildcards_keep_posting_order) {
  run(3, {}, [](Rank& rank, Endpoint& endpoint) {
    uint64_t values[4] = {};
    Request requests[4];
    if (rank.index == 0) {
      endpoint.receive(2, &values[0], 8, 0x10, requests[0]);
      endpoint.receive(FI_ADDR_UNSPEC, &values[1], 8, 0x1f, requests[1], 0x0f);
      endpoint.receive(1, &values[2], 8, 0x10, requests[2]);
      endpoint.receive(FI_ADDR_UNSPEC, &values[3], 8, 0x10, requests[3]);
      rank.reach(1);
      endpoint.wait(requests[2]);
      CHECK(values[1] == 10 && values[2] == 11 && !requests[0].done && !requests[3].done);
      rank.reach(2);
      endpoint.wait(requests[3]);
      CHECK(values[0] == 20 && values[3] == 21);
    } else {
      rank.await(0, rank.index);
      for (const uint64_t value : {10 * rank.index, 10 * rank.index + 1})
        endpoint.send_now(0, &value, 8, 0x10);
    }
  });
}

TEST_IN(kAll, a_peek_can_claim_or_discard) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    for (const size_t size : {size_t{8}, 10 * kKiB, 200 * kKiB}) {
      if (rank.index == 0) {
        const Bytes bytes[] = {{size, 0}, {size, 1}, {size, 2}, {size, 3}};
        Request requests[4];
        for (size_t i = 0; i < 4; ++i) endpoint.send(1, bytes[i].data(), size, 1, requests[i]);
        for (Request& request : requests) endpoint.wait(request);
        continue;
      }
      Request claims[2];
      Request request;
      for (Request& claim : claims) probe(endpoint, 0, 1, claim, FI_CLAIM);
      probe(endpoint, 0, 1, request, FI_DISCARD);
      CHECK(claims[0].entry.len == size && request.entry.len == size);
      Bytes in(size, 9);
      endpoint.receive_now(0, in.data(), size, 1);
      CHECK(in.has(3));

      const iovec part{in.data(), size};
      for (const uint64_t discards : {FI_DISCARD, 0ULL}) {
        Request& claim = claims[discards != 0 ? 0 : 1];
        const fi_msg_tagged message{&part, nullptr, 1, FI_ADDR_UNSPEC, 0, 0, &claim, 0};
        endpoint.start("FI_CLAIM", claim,
                       [&] { return fi_trecvmsg(endpoint.get(), &message, FI_CLAIM | discards); });
        endpoint.wait(claim);
        CHECK(in.has(discards != 0 ? 3 : 1));
        CHECK_EQ(fi_trecvmsg(endpoint.get(), &message, FI_CLAIM), -FI_EINVAL);
      }
    }
  });
}

// Found by upstream's fi_rdm_tagged_peek, which passes an entry full of stack garbage.
TEST_IN(kShm, a_missed_peek_does_not_write_through_err_data) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    const fi_msg_tagged message{nullptr, nullptr, 0, FI_ADDR_UNSPEC, 1, 0, nullptr, 0};
    check(fi_trecvmsg(endpoint.get(), &message, FI_PEEK), "fi_trecvmsg");
    fi_cq_err_entry entry;
    std::memset(&entry, 0x55, sizeof entry);
    CHECK_EQ(fi_cq_readerr(endpoint.queue(), &entry, 0), 1);
    CHECK(entry.err == FI_ENOMSG && entry.err_data_size == 0);
  });
}

TEST_IN(kAll, a_cancelled_receive_takes_no_message) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    uint64_t values[2] = {};
    Request requests[2];
    for (size_t i = 0; i < 2; ++i) endpoint.receive(1 - rank.index, &values[i], 8, 3, requests[i]);
    check(fi_cancel(&endpoint.get()->fid, &requests[0]), "fi_cancel");
    CHECK_EQ(endpoint.outcome(requests[0]), FI_ECANCELED);
    rank.barrier();
    const uint64_t value = 42;
    endpoint.send_now(1 - rank.index, &value, 8, 3);
    endpoint.wait(requests[1]);
    CHECK(values[0] == 0 && values[1] == 42);
  });
}

TEST_IN(kAll, a_multi_receive_buffer_is_filled_in_order_and_released_last) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const std::vector<size_t> sizes{100 * kKiB, 8, 0, 3000, 100 * kKiB, 100 * kKiB, 150 * kKiB};
    if (rank.index == 0) {
      for (size_t i = 0; i < sizes.size(); ++i) {
        const Bytes bytes(sizes[i], i);
        Request request;
        endpoint.start("fi_senddata", request, [&] {
          return fi_senddata(endpoint.get(), bytes.data(), sizes[i], nullptr, i, 1, &request);
        });
        endpoint.wait(request);
      }
      return;
    }
    // The first buffer is released by a message that does not fit, the second by being full.
    poll_for(endpoint, std::chrono::milliseconds(20));
    Bytes buffers[] = {{250 * kKiB, 99}, {250 * kKiB, 99}};
    for (Bytes& buffer : buffers) {
      const iovec part{buffer.data(), buffer.size()};
      const fi_msg message{&part, nullptr, 1, FI_ADDR_UNSPEC, &buffer, 0};
      check(fi_recvmsg(endpoint.get(), &message, FI_MULTI_RECV), "fi_recvmsg");
    }
    size_t offset = 0;
    size_t released = 0;
    for (size_t next = 0; released < 2;) {
      fi_cq_tagged_entry entry;
      CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, 60000), 1);
      CHECK(entry.op_context == &buffers[released]);
      if ((entry.flags & FI_RECV) != 0) {
        CHECK(entry.data == next && entry.len == sizes[next] &&
              entry.buf == buffers[released].data() + offset);
        CHECK(has_pattern(entry.buf, entry.len, next++));
        offset += entry.len;
      }
      if ((entry.flags & FI_MULTI_RECV) == 0) continue;
      CHECK_EQ(next, released++ == 0 ? 5 : 7);
      offset = 0;
    }
  });
}

TEST_IN(kAll, completions_give_the_source_once_it_is_known) {
  Options options;
  options.caps |= FI_SOURCE;
  run(2, [&](Rank& rank) {
    Endpoint endpoint(options);
    const Name theirs = rank.gather(endpoint.name())[1 - rank.index];
    endpoint.insert(endpoint.name());
    char letter = 0;
    if (rank.index == 0) {
      const fi_addr_t peer = endpoint.insert(theirs);
      for (uint64_t step = 0; step < 2; ++step) {
        rank.await(1, step);
        endpoint.send_now(peer, &letter, 1);
      }
      rank.while_waiting = [&] { endpoint.poll(); };
    } else {
      for (const fi_addr_t expected : {FI_ADDR_NOTAVAIL, fi_addr_t{1}}) {
        check(fi_trecv(endpoint.get(), &letter, 1, nullptr, FI_ADDR_UNSPEC, 0, 0, &letter),
              "fi_trecv");
        fi_cq_tagged_entry entry;
        fi_addr_t source = 7;
        CHECK_EQ(fi_cq_sreadfrom(endpoint.queue(), &entry, 1, &source, nullptr, 60000), 1);
        CHECK_EQ(source, expected);
        endpoint.insert(theirs);
        rank.reach(1);
      }
    }
    rank.barrier();
  });
}

TEST_IN(kShm, a_hung_job_can_show_its_mismatched_tag) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    char letter = 0;
    if (rank.index == 0) return endpoint.send_now(1, &letter, 1, 41);
    Request request;
    probe(endpoint, 0, 41, request);
    endpoint.receive(0, &letter, 1, 42, request);

    // As from inside an MPI job, which has no handle on the endpoint.
    std::vector<fid_ep*> endpoints;
    const auto collect = [](fid_domain*, fid_ep* each, void* all) {
      static_cast<std::vector<fid_ep*>*>(all)->push_back(each);
    };
    check(endpoint.fabric_extension().each_endpoint(collect, &endpoints), "each_endpoint");
    CHECK(endpoints == std::vector{endpoint.get()});
    std::vector<fi_keel_queue_entry> entries;
    const auto visit = [](const fi_keel_queue_entry* entry, void* all) {
      static_cast<decltype(entries)*>(all)->push_back(*entry);
    };
    check(endpoint.extension().each_queued(endpoints[0], visit, &entries), "each_queued");
    CHECK_EQ(entries.size(), 2);
    CHECK(entries[0].unexpected == 0 && entries[0].tag == 42 && entries[0].source == 0 &&
          entries[0].context == &request);
    CHECK(entries[1].unexpected == 1 && entries[1].tag == 41 && entries[1].source == 0 &&
          entries[1].length == 1);
  });
}

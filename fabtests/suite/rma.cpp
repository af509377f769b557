// RMA: addressing, keys, ordering and events.
#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kAll, rma_is_exact_with_either_addressing) {
  for (const int mode : {0, FI_MR_VIRT_ADDR | FI_MR_PROV_KEY}) {
    run(2, with_mr_mode(mode), [&](Rank& rank, Endpoint& endpoint) {
      CHECK_EQ(endpoint.info().domain_attr->mr_mode, mode);
      const Shared shared(rank, endpoint, 2 * kMiB, 1);
      CHECK((shared.at(1).address == 0) == (mode == 0) && (shared.at(1).key < 100) == (mode == 0));
      Bytes model(shared.bytes.size(), 1);
      uint64_t seed = 2;
      for (const size_t size : {size_t{0}, size_t{1}, size_t{9}, 4 * kKiB, 16 * kKiB - 24,
                                16 * kKiB, 16 * kKiB + 129, 100 * kKiB, kMiB + 1}) {
        const size_t offset = 1001 * ++seed;
        fill_pattern(model.data() + offset, size, seed);
        if (rank.index == 1) continue;
        Bytes bytes(size, seed);
        Request request;
        endpoint.write(1, bytes.data(), size, shared.at(1, offset), request);
        endpoint.wait(request);
        CHECK_EQ(request.entry.flags, FI_RMA | FI_WRITE);
        fill_pattern(bytes.data(), size, 0);
        endpoint.read(1, bytes.data(), size, shared.at(1, offset), request);
        endpoint.wait(request);
        CHECK(bytes.has(seed) && request.entry.flags == (FI_RMA | FI_READ));
      }
      rank.barrier();
      if (rank.index == 0) return;
      CHECK(shared.bytes == model);
      if (on_verbs())
        CHECK(endpoint.counter("verbs_rdma_read_bytes") > kMiB &&
              endpoint.counter("verbs_rdma_write_bytes") > kMiB);
      if (on_tcp()) CHECK_THAT(direct_bytes(endpoint), >, 2 * kMiB);
    });
  }
}

TEST_IN(kAll, rma_takes_iovs_on_both_sides) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    const Shared first(rank, endpoint, 100 * kKiB, 1);
    const Shared second(rank, endpoint, 100 * kKiB, 1);
    for (const size_t half : {size_t{16}, 80 * kKiB}) {
      Bytes bytes(2 * half, half);
      if (rank.index == 0) {
        const iovec parts[] = {{bytes.data(), 3}, {bytes.data() + 3, 2 * half - 3}};
        const fi_rma_iov ranges[] = {{first.at(1).address, half, first.at(1).key},
                                     {second.at(1).address, half, second.at(1).key}};
        Request request;
        const fi_msg_rma message{parts, nullptr, 2, 1, ranges, 2, &request, 0};
        endpoint.start("fi_writemsg", request,
                       [&] { return fi_writemsg(endpoint.get(), &message, 0); });
        endpoint.wait(request);
        fill_pattern(bytes.data(), bytes.size(), 0);
        endpoint.start("fi_readmsg", request,
                       [&] { return fi_readmsg(endpoint.get(), &message, 0); });
        endpoint.wait(request);
        CHECK(bytes.has(half));
      }
      rank.barrier();
      if (rank.index == 1)
        CHECK(has_pattern(first.bytes.data(), half, half) &&
              std::memcmp(second.bytes.data(), bytes.data() + half, half) == 0);
      rank.barrier();
    }
  });
}

TEST_IN(kAll, a_wrong_key_range_or_right_fails_and_changes_nothing) {
  for (const bool is_direct : {true, false}) {
    const Setting single_copy("FI_KEEL_SINGLE_COPY", is_direct ? "on" : "off");
    const int mode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | (is_direct ? FI_MR_ALLOCATED : 0);
    run(2, with_mr_mode(mode), [&](Rank& rank, Endpoint& endpoint) {
      constexpr size_t kSize = 128 * kKiB;
      Shared closed(rank, endpoint, kSize, 1);
      const Shared open(rank, endpoint, kSize, 1);
      const Shared readable(rank, endpoint, kSize, 1, FI_REMOTE_READ);
      const Shared writable(rank, endpoint, kSize, 1, FI_REMOTE_WRITE);
      Bytes bytes(kSize, 0);
      Request request;
      // Without FI_MR_ALLOCATED, this leaves the region's memory in the target's cache.
      if (rank.index == 0)
        endpoint.read(1, bytes.data(), kSize, closed.at(1), request), endpoint.wait(request);
      rank.barrier();
      closed.region.reset();
      rank.barrier();
      if (rank.index == 1 && on_verbs())
        CHECK_EQ(endpoint.counter("mr_entries"), is_direct ? 0 : 4);

      for (const size_t size : {size_t{8}, kSize}) {
        if (rank.index == 1) break;
        fill_pattern(bytes.data(), kSize, 2);
        const auto refused = [&](Window to_write, Window to_read, int error,
                                 const std::string& text) {
          endpoint.write(1, bytes.data(), size, to_write, request);
          CHECK_EQ(endpoint.outcome(request), error);
          CHECK_HAS(request.error_text, text);
          endpoint.read(1, bytes.data(), size, to_read, request);
          CHECK_EQ(endpoint.outcome(request), error);
          uint64_t fetched = 5;
          endpoint.fetch_add(
              1, fetched, fetched,
              {to_write.address + (to_write.address > open.at(1).address ? size - 8 : 0),
               to_write.key},
              request);
          CHECK(endpoint.outcome(request) == error && fetched == 5 && bytes.has(2));
        };
        const Window unknown{open.at(1).address, open.at(1).key + 1};
        const Window before{open.at(1).address - 1, open.at(1).key};
        refused(unknown, unknown, FI_EKEYREJECTED,
                peer_name(rank, 1) + ": the target has no region with this key");
        refused(closed.at(1), closed.at(1), FI_EKEYREJECTED, "no region with this key");
        refused(before, before, FI_EACCES, "outside the target's region");
        refused(open.at(1, kSize - size + 1), open.at(1, kSize - size + 1), FI_EACCES,
                "outside the target's region");
        refused(readable.at(1), writable.at(1), FI_EACCES, "does not grant this access");
      }
      rank.barrier();
      CHECK(closed.bytes.has(1) && open.bytes.has(1) && readable.bytes.has(1) &&
            writable.bytes.has(1));
      // All but the atomics and the unknown key have been tried on the device first.
      if (rank.index == 0 && on_verbs())
        CHECK_EQ(endpoint.counter("verbs_rma_redone"), is_direct ? 16 : 0);
      exercise(endpoint, 1 - rank.index, kSize);
    });
  }
}

// tcp.cpp has the same for TCP, which no setting makes pipeline a plain buffer.
TEST_IN(kShm | kVerbs, closing_a_region_ends_the_transfers_that_use_it) {
  // The thread could finish the write before the region is closed.
  const Setting silent = no_async_progress();
  const Pipelining pipelining;
  run(2, with_mr_mode(0), [](Rank& rank, Endpoint& endpoint) {
    Shared shared(rank, endpoint, large(32 * kMiB, 8 * kMiB), 1);
    greet(endpoint, 1 - rank.index);
    if (rank.index == 0) {
      const Bytes bytes(shared.bytes.size(), 2);
      Request request;
      endpoint.write(1, bytes.data(), bytes.size(), shared.at(1), request);
      CHECK_EQ(endpoint.outcome(request), FI_EKEYREJECTED);
      CHECK_HAS(request.error_text, "closed the region");
    } else {
      rank.wait_until("the write to begin",
                      [&] { return path_counter(endpoint, "pipelined_bytes") != 0; });
      shared.region.reset();
      fill_pattern(shared.bytes.data(), shared.bytes.size(), 3);
    }
    greet(endpoint, 1 - rank.index);
    CHECK(shared.bytes.has(rank.index == 0 ? 1 : 3));
  });
}

TEST_IN(kAll, a_requested_key_is_unique_until_its_region_closes) {
  run(1, with_mr_mode(0), [](Rank&, Endpoint& endpoint) {
    const auto open = [&](fid_mr** region) {
      return fi_mr_reg(endpoint.domain(), nullptr, SIZE_MAX, FI_REMOTE_READ, 0, 1ULL << 63, 0,
                       region, nullptr);
    };
    auto first = opened<fid_mr>("fi_mr_reg", open);
    fid_mr* second = nullptr;
    CHECK_EQ(open(&second), -FI_ENOKEY);
    first.reset();
    CHECK_EQ(fi_mr_key(opened<fid_mr>("fi_mr_reg", open).get()), 1ULL << 63);
  });
}

// Found by upstream's fi_multi_mr, which offers every mode bit and then assumes none.
TEST_IN(kAll, the_target_counts_writes_and_gets_their_data) {
  run(2, [](Rank& rank) {
    Owned<fid_cntr> all_writes;
    Options options;
    options.caps |= FI_RMA_EVENT;
    options.before_enable = [&](Endpoint& endpoint) {
      all_writes = open_counter(endpoint);
      check(fi_ep_bind(endpoint.get(), &all_writes->fid, FI_REMOTE_WRITE), "fi_ep_bind");
    };
    Endpoint endpoint(options);
    join(rank, endpoint);
    CHECK_EQ(endpoint.info().domain_attr->mr_mode, 0);
    auto region_writes = open_counter(endpoint);
    Shared counted(rank, endpoint, 200 * kKiB, 1);
    check(fi_mr_bind(counted.region.get(), &region_writes->fid, FI_REMOTE_WRITE), "fi_mr_bind");
    Shared other(rank, endpoint, 8, 1);
    if (rank.index == 0) {
      const Bytes bytes(counted.bytes.size(), 2);
      Request request;
      endpoint.retry("fi_inject_writedata", [&] {
        return fi_inject_writedata(endpoint.get(), bytes.data(), 8, 11, 1, 0, other.at(1).key);
      });
      endpoint.start("fi_writedata", request, [&] {
        return fi_writedata(endpoint.get(), bytes.data(), bytes.size(), nullptr, 22, 1, 0,
                            counted.at(1).key, &request);
      });
      endpoint.wait(request);
    } else {
      CHECK_EQ(fi_cntr_wait(region_writes.get(), 1, 60000), 0);
      CHECK(counted.bytes.has(2) && other.bytes.has(2));
      endpoint.poll();
      CHECK(fi_cntr_read(all_writes.get()) == 2 && fi_cntr_read(region_writes.get()) == 1 &&
            endpoint.unclaimed.size() == 2);
      CHECK(endpoint.unclaimed[0].entry.data == 11 && endpoint.unclaimed[1].entry.data == 22);
      CHECK_EQ(endpoint.unclaimed[1].entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    }
    rank.barrier();
    endpoint.close();
    all_writes.reset();
  });
}

TEST_IN(kAll, a_fence_or_a_requested_order_holds_a_send_behind_a_large_write) {
  for (const bool by_fence : {true, false}) {
    Options options;
    if (!by_fence)
      options.adjust_hints = [](fi_info& hints) {
        hints.tx_attr->msg_order |= FI_ORDER_SAW | FI_ORDER_WAW | FI_ORDER_RAW;
      };
    run(2, options, [&](Rank& rank, Endpoint& endpoint) {
      const Shared shared(rank, endpoint, kMiB, 0);
      for (uint64_t round = 1; round <= 4; ++round) {
        char letter = 0;
        if (rank.index == 1) {
          endpoint.receive_now(0, &letter, 1);
          CHECK(shared.bytes.has(round));
        } else {
          const Bytes bytes(kMiB, round);
          Request requests[2];
          endpoint.write(1, bytes.data(), kMiB, shared.at(1), requests[0]);
          send_with(endpoint, 1, &letter, 1, 0, requests[1], by_fence ? FI_FENCE : 0);
          endpoint.wait(requests[1]);
          CHECK(requests[0].done);
        }
        rank.barrier();
      }
    });
  }
}

TEST_IN(kAll, requested_orders_hold_between_large_and_small_rma) {
  Options options;
  options.adjust_hints = [](fi_info& hints) {
    hints.tx_attr->msg_order |= FI_ORDER_WAW | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_RAR;
  };
  run(2, options, [](Rank& rank, Endpoint& endpoint) {
    const size_t size = large(kMiB, 128 * kKiB);
    const Shared shared(rank, endpoint, size, 0);
    for (uint64_t round = 1; round <= 6 && rank.index == 0; ++round) {
      // The small operations are on the last word, which the large ones reach last.
      const Window last = shared.at(1, size - 8);
      const Bytes out(size, round);
      Bytes in(size, 0);
      const uint64_t marks[] = {1000 + round, 2000 + round};
      uint64_t seen = 0;
      Request requests[5];
      endpoint.write(1, out.data(), size, shared.at(1), requests[0]);
      endpoint.read(1, &seen, 8, last, requests[1]);
      endpoint.write(1, &marks[0], 8, last, requests[2]);
      endpoint.read(1, in.data(), size, shared.at(1), requests[3]);
      endpoint.write(1, &marks[1], 8, last, requests[4]);
      for (Request& request : requests) endpoint.wait(request);
      CHECK_EQ(seen, pattern_word(round, size - 8));
      CHECK(has_pattern(in.data(), size - 8, round) &&
            std::memcmp(&in[size - 8], &marks[0], 8) == 0);
    }
    rank.barrier();
  });
}

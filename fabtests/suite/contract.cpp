// What libfabric's manual promises, and clients other than MPI rely on.
#include <csignal>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// Null if the hints are refused.
Owned<fi_info> answer_to(const std::function<void(fi_info&)>& adjust,
                         const char* service = nullptr) {
  Options options;
  options.adjust_hints = adjust;
  fi_info* info = nullptr;
  const int result = fi_getinfo(api_version(), nullptr, service, service != nullptr ? FI_SOURCE : 0,
                                make_hints(options).get(), &info);
  CHECK(result == 0 || result == -FI_ENODATA);
  return Owned<fi_info>(result == 0 ? info : nullptr);
}

Owned<fid_ep> bare_endpoint(const Endpoint& base, const fi_info& info, uint64_t directions,
                            void* context = nullptr) {
  auto endpoint = opened<fid_ep>("fi_endpoint", [&](fid_ep** object) {
    return fi_endpoint(base.domain(), const_cast<fi_info*>(&info), object, context);
  });
  check(fi_ep_bind(endpoint.get(), &base.vector()->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(endpoint.get(), &base.queue()->fid, directions), "fi_ep_bind");
  check(fi_enable(endpoint.get()), "fi_enable");
  return endpoint;
}

fi_addr_t insert_own(const Endpoint& base, fid_ep* endpoint) {
  Name name{};
  size_t size = sizeof name;
  check(fi_getname(&endpoint->fid, &name, &size), "fi_getname");
  return base.insert(name);
}

}  // namespace

TEST_IN(kShm, a_hint_is_met_or_refused_and_never_lowered) {
  using Domain = fi_domain_attr;
  for (const auto field : {&Domain::cq_cnt, &Domain::cntr_cnt, &Domain::ep_cnt, &Domain::mr_cnt,
                           &Domain::tx_ctx_cnt, &Domain::rx_ctx_cnt, &Domain::max_err_data}) {
    const auto asking = [&](size_t count) {
      return answer_to([&](fi_info& hints) { hints.domain_attr->*field = count; });
    };
    const size_t modest = field == &Domain::max_err_data ? 100 : 1000000;
    CHECK_THAT(asking(modest)->domain_attr->*field, >=, modest);
    CHECK(!asking(size_t{1} << 40));
  }
  CHECK(!answer_to([](fi_info& hints) { hints.rx_attr->total_buffered_recv = 64 * kMiB; }));
  const Owned<fi_info> info = answer_to([](fi_info& hints) {
    hints.rx_attr->total_buffered_recv = kMiB;
    hints.ep_attr->max_order_waw_size = SIZE_MAX;
    hints.ep_attr->protocol = 0x6c6b;
    hints.domain_attr->tclass = hints.tx_attr->tclass = FI_TC_LOW_LATENCY;
    hints.tx_attr->caps = FI_RMA | FI_WRITE;
  });
  CHECK(info->rx_attr->total_buffered_recv == kMiB &&
        info->ep_attr->max_order_waw_size == SIZE_MAX && info->ep_attr->protocol == 0x6c6b &&
        info->tx_attr->tclass == FI_TC_LOW_LATENCY &&
        info->domain_attr->tclass == FI_TC_LOW_LATENCY && (info->caps & FI_REMOTE_WRITE) != 0);
  CHECK(!answer_to([](fi_info& hints) { hints.ep_attr->protocol = FI_PROTO_RXM; }));

#if FI_MAJOR_VERSION >= 2
  const Owned<fi_info> hints = make_hints({});
  for (const uint32_t groups : {0, 1}) {
    hints->domain_attr->max_group_id = groups;
    fi_info* newer = nullptr;
    CHECK_EQ(fi_getinfo(FI_VERSION(2, 0), nullptr, nullptr, 0, hints.get(), &newer),
             groups == 0 ? 0 : -FI_ENODATA);
    fi_freeinfo(newer);
  }
#endif
}

TEST_IN(kShm, an_interface_with_shorter_structures_is_refused) {
  for (const uint32_t minor : {4, 5}) {
    fi_info* info = nullptr;
    CHECK_EQ(fi_getinfo(FI_VERSION(1, minor), nullptr, nullptr, 0, make_hints({}).get(), &info),
             minor == 5 ? 0 : -FI_ENODATA);
    fi_freeinfo(info);
  }
}

TEST_IN(kShm, a_service_with_fi_source_takes_the_place_of_the_src_addr_hint) {
  const auto damaged = [](fi_info& hints) { hints.src_addr = calloc(1, hints.src_addrlen = 32); };
  CHECK(!answer_to(damaged) && answer_to(damaged, "5000"));
}

TEST_IN(kShm, the_first_open_fabric_and_domain_are_reported_unasked) {
  run(1, [](Rank&) {
    const auto usual = [](fi_info&) {};
    CHECK(answer_to(usual)->domain_attr->domain == nullptr);
    const Endpoint first;
    const Endpoint second;
    const Owned<fi_info> info = answer_to(usual);
    CHECK(info->domain_attr->domain == first.domain() &&
          info->fabric_attr->fabric == first.fabric());
    CHECK(answer_to([](fi_info& hints) { hints.domain_attr->mr_mode = 0; })->domain_attr->domain ==
          nullptr);
    const Setting open_mpi("OMPI_COMM_WORLD_SIZE", "1");
    const Setting one_node("OMPI_COMM_WORLD_LOCAL_SIZE", "1");
    CHECK(answer_to(usual)->domain_attr->domain == nullptr &&
          answer_to(usual)->fabric_attr->fabric == nullptr);
  });
}

TEST_IN(kShm, an_address_vector_says_which_type_it_chose) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    fi_av_attr attributes{};
    const auto vector = opened<fid_av>("fi_av_open", [&](fid_av** object) {
      return fi_av_open(endpoint.domain(), &attributes, object, nullptr);
    });
    CHECK_EQ(attributes.type, FI_AV_TABLE);
    fi_addr_t self = 0;
    CHECK_EQ(fi_av_remove(endpoint.vector(), &self, 1, FI_MORE), -FI_EBADFLAGS);
  });
}

// Sandia OpenSHMEM takes its write counter to mean delivery, though it asks for no such level.
TEST_IN(kAll, counters_that_are_bound_after_enabling_count_delivered_rma) {
  run(2, [](Rank& rank) {
    Owned<fid_cntr> writes;
    Endpoint endpoint;
    join(rank, endpoint);
    writes = open_counter(endpoint);
    CHECK_EQ(fi_ep_bind(endpoint.get(), &writes->fid, FI_REMOTE_WRITE), -FI_EOPBADSTATE);
    check(fi_ep_bind(endpoint.get(), &writes->fid, FI_WRITE), "fi_ep_bind");
    {
      const Shared shared(rank, endpoint, 8, 0);
      const Bytes bytes(8, 1);
      const Window to = shared.at(1 - rank.index);
      endpoint.retry("fi_inject_write", [&] {
        return fi_inject_write(endpoint.get(), bytes.data(), 8, 1 - rank.index, to.address, to.key);
      });
      check(fi_cntr_wait(writes.get(), 1, 60000), "fi_cntr_wait");
      while_computing(rank, [&] { rank.barrier(); });
      CHECK(shared.bytes.has(1) && fi_cntr_read(writes.get()) == 1);
    }
    endpoint.close();
    writes.reset();
  });
}

TEST_IN(kShm, an_operation_whose_end_nothing_could_report_is_refused) {
  run(1, {}, [](Rank&, Endpoint& base) {
    char letter = 0;
    const auto sender = bare_endpoint(base, base.info(), FI_TRANSMIT);
    const auto receiver = bare_endpoint(base, base.info(), FI_RECV);
    CHECK_EQ(fi_recv(sender.get(), &letter, 1, nullptr, FI_ADDR_UNSPEC, &letter), -FI_ENOCQ);
    CHECK_EQ(fi_send(receiver.get(), &letter, 1, nullptr, 0, &letter), -FI_ENOCQ);
    CHECK_EQ(fi_read(receiver.get(), &letter, 1, nullptr, 0, 0, 0, &letter), -FI_ENOCQ);
    base.retry("fi_tinject", [&] { return fi_tinject(receiver.get(), "k", 1, 0, 0); });
    base.receive_now(FI_ADDR_UNSPEC, &letter, 1);
    CHECK_EQ(letter, 'k');
  });
}

TEST_IN(kAll,
        an_endpoint_serves_only_the_remote_access_in_its_caps_and_a_region_only_its_auth_key) {
  run(1, {}, [](Rank&, Endpoint& base) {
    const Owned<fi_info> info(fi_dupinfo(&base.info()));
    info->caps = FI_RMA | FI_REMOTE_READ;
    Request failed_inject;
    const auto target = bare_endpoint(base, *info, FI_TRANSMIT | FI_RECV);
    const auto initiator = bare_endpoint(base, base.info(), FI_TRANSMIT | FI_RECV, &failed_inject);
    const fi_addr_t peer = insert_own(base, target.get());
    Bytes exposed(64, 1);
    Bytes bytes(64, 2);
    Window window{};
    const auto region =
        base.open_region(exposed.data(), 64, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
    // An operation with no context of its own fails with its endpoint's.
    base.retry("fi_inject_write", [&] {
      return fi_inject_write(initiator.get(), bytes.data(), 64, peer, window.address, window.key);
    });
    CHECK_EQ(base.outcome(failed_inject), FI_EACCES);
    Request request;
    base.read(peer, bytes.data(), 64, window, request);
    base.wait(request);
    CHECK(bytes.has(1) && exposed.has(1));

    uint8_t key[] = "key";
    const iovec part{exposed.data(), 64};
    fi_mr_attr attributes{};
    attributes.mr_iov = &part;
    attributes.iov_count = 1;
    attributes.access = FI_REMOTE_READ;
    attributes.auth_key = key;
    attributes.auth_key_size = sizeof key;
    const auto keyed = opened<fid_mr>("fi_mr_regattr", [&](fid_mr** object) {
      return fi_mr_regattr(base.domain(), &attributes, 0, object);
    });
    window.key = fi_mr_key(keyed.get());
    base.read(peer, bytes.data(), 64, window, request);
    CHECK_EQ(base.outcome(request), FI_EKEYREJECTED);
    info->caps = base.info().caps;
    info->ep_attr->auth_key =
        static_cast<uint8_t*>(std::memcpy(malloc(sizeof key), key, sizeof key));
    info->ep_attr->auth_key_size = sizeof key;
    const auto insider = bare_endpoint(base, *info, FI_TRANSMIT | FI_RECV);
    const fi_addr_t self = insert_own(base, insider.get());
    base.start("fi_read", request, [&] {
      return fi_read(insider.get(), bytes.data(), 64, nullptr, self, window.address, window.key,
                     &request);
    });
    base.wait(request);
  });
}

TEST_IN(kShm, a_raw_key_maps_to_the_regions_key) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    char letter = 0;
    Window window{};
    const auto region = endpoint.open_region(&letter, 1, FI_REMOTE_READ, window);
    uint8_t raw[16];
    uint64_t base = 0;
    size_t size = 0;
    CHECK_EQ(fi_mr_raw_attr(region.get(), &base, nullptr, &size, 0), -FI_ETOOSMALL);
    check(fi_mr_raw_attr(region.get(), &base, raw, &size, 0), "fi_mr_raw_attr");
    uint64_t key = 0;
    CHECK_EQ(fi_mr_map_raw(endpoint.domain(), base, raw, 4, &key, 0), -FI_EINVAL);
    check(fi_mr_map_raw(endpoint.domain(), base, raw, size, &key, 0), "fi_mr_map_raw");
    CHECK(size == 8 && key == window.key && base == window.address);
    check(fi_mr_unmap_key(endpoint.domain(), key), "fi_mr_unmap_key");
  });
}

TEST_IN(kShm, an_alias_has_flags_of_its_own_for_every_call) {
  Options options;
  options.queue_flags = FI_SELECTIVE_COMPLETION;
  run(1, options, [](Rank& rank, Endpoint& endpoint) {
    const auto alias_of = [](fid_ep* parent, uint64_t flags) {
      return opened<fid_ep>("fi_ep_alias",
                            [&](fid_ep** object) { return fi_ep_alias(parent, object, flags); });
    };
    CHECK_HAS(thrown_by([&] { alias_of(endpoint.get(), FI_COMPLETION); }), "Invalid argument");
    const auto sender = alias_of(endpoint.get(), FI_TRANSMIT | FI_COMPLETION);
    const auto both = alias_of(sender.get(), FI_RECV | FI_COMPLETION);
    fid_ep* alias = both.get();
    CHECK_EQ(fi_close(&endpoint.get()->fid), -FI_EBUSY);
    const auto completes = [&](const auto& call) {
      Request request;
      endpoint.start("a call through the alias", request, [&] { return call(&request); });
      endpoint.wait(request);
      return request.entry;
    };
    uint64_t word = 5;
    uint64_t got = 0;
    completes([&](void* context) { return fi_senddata(alias, &word, 8, nullptr, 6, 0, context); });
    CHECK_EQ(
        completes([&](void* context) { return fi_recv(alias, &got, 8, nullptr, 0, context); }).data,
        6);
    completes([&](void* context) { return fi_tsend(alias, &++word, 8, nullptr, 0, 7, context); });
    CHECK_EQ(completes([&](void* context) {
               return fi_trecv(alias, &got, 8, nullptr, 0, 0, 7, context);
             }).tag,
             7);
    CHECK_EQ(got, 6);

    const Shared shared(rank, endpoint, 8, 0);
    const Window at = shared.at(0);
    completes([&](void* context) {
      return fi_write(alias, &word, 8, nullptr, 0, at.address, at.key, context);
    });
    completes([&](void* context) {
      return fi_atomic(alias, &word, 1, nullptr, 0, at.address, at.key, FI_UINT64, FI_SUM, context);
    });
    completes([&](void* context) {
      return fi_fetch_atomic(alias, &word, 1, nullptr, &got, nullptr, 0, at.address, at.key,
                             FI_UINT64, FI_SUM, context);
    });
    CHECK_EQ(got, 12);
    const uint64_t expected = 18;
    completes([&](void* context) {
      return fi_compare_atomic(alias, &word, 1, nullptr, &expected, nullptr, &got, nullptr, 0,
                               at.address, at.key, FI_UINT64, FI_CSWAP, context);
    });
    CHECK_EQ(got, 18);
    // The endpoint's own calls still ask for no completion.
    check(fi_write(endpoint.get(), &expected, 8, nullptr, 0, at.address, at.key, nullptr),
          "fi_write");
    completes([&](void* context) {
      return fi_read(alias, &got, 8, nullptr, 0, at.address, at.key, context);
    });
    CHECK(got == 18 && endpoint.unclaimed.empty());
  });
}

TEST_IN(kShm, a_receive_takes_a_completion_level) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    Request request;
    const fi_msg message{nullptr, nullptr, 0, FI_ADDR_UNSPEC, &request, 0};
    check(fi_recvmsg(endpoint.get(), &message, FI_COMPLETION | FI_TRANSMIT_COMPLETE), "fi_recvmsg");
    check(fi_inject(endpoint.get(), nullptr, 0, 0), "fi_inject");
    endpoint.wait(request);
  });
}

TEST_IN(kShm, a_threshold_is_taken_by_value_or_through_a_pointer) {
  run(1, {}, [](Rank&, Endpoint& base) {
    fi_cq_attr attributes{};
    attributes.wait_obj = FI_WAIT_UNSPEC;
    attributes.wait_cond = FI_CQ_COND_THRESHOLD;
    const auto queue = opened<fid_cq>("fi_cq_open", [&](fid_cq** object) {
      return fi_cq_open(base.domain(), &attributes, object, nullptr);
    });
    const size_t two = 2;
    fi_cq_entry entries[2];
    for (const uintptr_t condition : {two, reinterpret_cast<uintptr_t>(&two), UINTPTR_MAX / 4})
      CHECK_EQ(fi_cq_sread(queue.get(), entries, 2, reinterpret_cast<void*>(condition), 1),
               -FI_EAGAIN);
  });
}

TEST_IN(kShm, a_handled_signal_ends_a_blocking_read) {
  Options options;
  options.wait_object = FI_WAIT_UNSPEC;
  run(1, options, [](Rank&, Endpoint& endpoint) {
    std::signal(SIGUSR1, [](int) {});
    const std::jthread signaller([waiter = pthread_self()](const std::stop_token& stop) {
      while (!stop.stop_requested())
        pthread_kill(waiter, SIGUSR1), std::this_thread::sleep_for(std::chrono::milliseconds(5));
    });
    // The job's own deadline ends these if no signal does.
    fi_cq_tagged_entry entry;
    CHECK_EQ(fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, -1), -FI_EAGAIN);
    fi_eq_attr attributes{};
    attributes.wait_obj = FI_WAIT_UNSPEC;
    const auto events = opened<fid_eq>("fi_eq_open", [&](fid_eq** object) {
      return fi_eq_open(endpoint.fabric(), &attributes, object, nullptr);
    });
    uint32_t event = 0;
    CHECK_EQ(fi_eq_sread(events.get(), &event, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
  });
}

TEST_IN(kShm, reading_a_counters_errors_does_not_hide_a_success_from_fi_trywait) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    const auto counter = open_counter(endpoint);
    fid* objects[] = {&counter->fid};
    CHECK_EQ(fi_cntr_read(counter.get()), 0);
    check(fi_cntr_add(counter.get(), 1), "fi_cntr_add");
    CHECK_EQ(fi_cntr_readerr(counter.get()), 0);
    CHECK_EQ(fi_trywait(endpoint.fabric(), objects, 1), -FI_EAGAIN);
    CHECK_EQ(fi_trywait(endpoint.fabric(), objects, 1), 0);
  });
}

TEST_IN(kShm, a_fenced_delivery_finds_every_earlier_inject_at_its_receiver) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    Bytes bytes(4 * kKiB, 1);
    const size_t count = kMiB / bytes.size() + 1;
    for (size_t i = 0; i < count; ++i) endpoint.inject(0, bytes.data(), bytes.size(), 1);
    Request fenced;
    send_with(endpoint, 0, nullptr, 0, 2, fenced, FI_FENCE | FI_DELIVERY_COMPLETE);
    endpoint.wait(fenced);
    CHECK_EQ(endpoint.counter("unexpected_bytes"), count * bytes.size());
  });
}

// Hints, addresses, the lives of objects, and bad arguments.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

int get_info(const std::function<void(fi_info&)>& adjust, Owned<fi_info>* kept = nullptr) {
  Options options;
  options.adjust_hints = adjust;
  fi_info* info = nullptr;
  const int result =
      fi_getinfo(api_version(), nullptr, nullptr, 0, make_hints(options).get(), &info);
  Owned<fi_info> owned(result == 0 ? info : nullptr);
  if (kept != nullptr) *kept = std::move(owned);
  return result;
}

}  // namespace

TEST_IN(kShm, hints_are_echoed_or_refused) {
  Owned<fi_info> info;
  CHECK_EQ(get_info(
               [](fi_info& hints) {
                 hints.caps = FI_TAGGED;
                 hints.tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
                 hints.domain_attr->mr_mode = FI_MR_ENDPOINT;
               },
               &info),
           0);
  CHECK(info->next == nullptr && info->mode == 0 && info->domain_attr->mr_mode == 0);
  CHECK(info->domain_attr->threading == FI_THREAD_DOMAIN &&
        info->tx_attr->op_flags == (FI_COMPLETION | FI_DELIVERY_COMPLETE));
  CHECK_EQ(info->caps & (FI_TAGGED | FI_MSG | FI_RMA | FI_DIRECTED_RECV | FI_SEND),
           FI_TAGGED | FI_SEND);
  // Found by upstream's fi_rdm_multi_client, which takes FI_AV_TABLE to mean a single peer.
  CHECK_EQ(info->domain_attr->av_type, FI_AV_UNSPEC);

  CHECK_EQ(get_info([](fi_info& hints) { hints.caps |= FI_TRIGGER; }), -FI_ENODATA);
  CHECK_EQ(get_info([](fi_info& hints) { hints.caps |= FI_HMEM; }), -FI_ENODATA);
  CHECK_EQ(get_info([](fi_info& hints) { hints.ep_attr->type = FI_EP_MSG; }), -FI_ENODATA);
  CHECK_EQ(get_info([](fi_info& hints) { hints.ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT; }),
           -FI_ENODATA);
  CHECK_EQ(get_info([](fi_info& hints) { hints.tx_attr->inject_size = kMiB; }), -FI_ENODATA);
}

// Found by Open MPI 5, whose one-sided part shares the domain of its two-sided part.
TEST_IN(kShm, an_open_domain_in_the_hints_is_described_as_it_is) {
  Options options;
  options.adjust_hints = [](fi_info& hints) { hints.domain_attr->mr_mode = 0; };
  run(1, options, [](Rank&, Endpoint& endpoint) {
    for (const fi_threading threading : {FI_THREAD_DOMAIN, FI_THREAD_SAFE}) {
      Owned<fi_info> info;
      CHECK_EQ(get_info(
                   [&](fi_info& hints) {
                     hints.domain_attr->domain = endpoint.domain();
                     hints.domain_attr->threading = threading;
                   },
                   &info),
               0);
      const bool shared = threading == FI_THREAD_DOMAIN;
      CHECK(info->domain_attr->domain == (shared ? endpoint.domain() : nullptr) &&
            (info->domain_attr->mr_mode == 0) == shared);
    }
  });
}

TEST_IN(kShm, what_keel_lacks_is_refused_cleanly) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    fid_ep* scalable = nullptr;
    CHECK_EQ(fi_scalable_ep(endpoint.domain(), const_cast<fi_info*>(&endpoint.info()), &scalable,
                            nullptr),
             -FI_ENOSYS);
    fid_stx* shared = nullptr;
    CHECK_EQ(fi_stx_context(endpoint.domain(), endpoint.info().tx_attr, &shared, nullptr),
             -FI_ENOSYS);
    fi_av_attr named{};
    named.name = "FI_NAMED_AV_1";
    fid_av* vector = nullptr;
    CHECK_EQ(fi_av_open(endpoint.domain(), &named, &vector, nullptr), -FI_ENOSYS);
    const fi_msg message{nullptr, nullptr, 0, 0, nullptr, 0};
    CHECK_EQ(fi_sendmsg(endpoint.get(), &message, FI_TRIGGER), -FI_EBADFLAGS);
  });
}

TEST_IN(kShm, bad_arguments_are_errors) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    char letter = 0;
    const iovec parts[5] = {};
    CHECK_EQ(fi_send(endpoint.get(), &letter, 1, nullptr, 1, nullptr), -FI_EINVAL);
    CHECK_EQ(fi_send(endpoint.get(), &letter, 1, nullptr, FI_ADDR_UNSPEC, nullptr), -FI_EINVAL);
    CHECK_EQ(fi_recv(endpoint.get(), &letter, 1, nullptr, 12345, nullptr), -FI_EINVAL);
    CHECK_EQ(fi_send(endpoint.get(), nullptr, 1, nullptr, 0, nullptr), -FI_EINVAL);
    CHECK_EQ(fi_sendv(endpoint.get(), parts, nullptr, 5, 0, nullptr), -FI_EINVAL);
    CHECK_EQ(fi_sendmsg(endpoint.get(), nullptr, 0), -FI_EINVAL);
    CHECK_EQ(fi_readmsg(endpoint.get(), nullptr, 0), -FI_EINVAL);
    CHECK_EQ(fi_cq_read(endpoint.queue(), nullptr, 1), -FI_EINVAL);
    Options options;
    options.before_enable = [&](Endpoint& early) {
      CHECK_EQ(fi_send(early.get(), &letter, 1, nullptr, 0, nullptr), -FI_EOPBADSTATE);
      CHECK_EQ(fi_ep_bind(early.get(), &endpoint.queue()->fid, FI_RECV), -FI_EDOMAIN);
    };
    const Endpoint other(options);
  });
}

TEST_IN(kShm, objects_in_use_do_not_close) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    for (fid* object : {&endpoint.fabric()->fid, &endpoint.domain()->fid, &endpoint.queue()->fid,
                        &endpoint.vector()->fid})
      CHECK_EQ(fi_close(object), -FI_EBUSY);
    exercise(endpoint, 0, kKiB);
  });
}

TEST_IN(kShm, an_address_vector_checks_reuses_and_prints_its_entries) {
  run(1, {}, [](Rank&, Endpoint& endpoint) {
    size_t size = 0;
    // Upstream's fi_rdm_stress has room for 32 bytes.
    CHECK(fi_getname(&endpoint.get()->fid, nullptr, &size) == -FI_ETOOSMALL && size <= 32);
    const Name own = endpoint.name();
    std::string three =
        std::string(own.bytes, size) + std::string(own.bytes, size) + std::string(own.bytes, size);
    ++three[size + 2];
    ++three[2 * size + 9];
    fi_addr_t indexes[3];
    int outcomes[3];
    CHECK_EQ(fi_av_insert(endpoint.vector(), three.data(), 3, indexes, FI_SYNC_ERR, outcomes), 1);
    CHECK(indexes[0] == 1 && indexes[1] == FI_ADDR_NOTAVAIL && outcomes[1] == FI_ENOPROTOOPT &&
          outcomes[2] == FI_EINVAL);

    fi_addr_t first = 0;
    check(fi_av_remove(endpoint.vector(), &first, 1, 0), "fi_av_remove");
    Name found{};
    CHECK_EQ(fi_av_lookup(endpoint.vector(), 0, found.bytes, &size), -FI_EINVAL);
    char text[200];
    size_t text_size = sizeof text;
    CHECK_HAS(fi_av_straddr(endpoint.vector(), own.bytes, text, &text_size), "fi_keel://5/");
    CHECK(fi_av_insertsvc(endpoint.vector(), text, nullptr, &first, 0, nullptr) == 1 && first == 0);
    CHECK(fi_av_lookup(endpoint.vector(), 0, found.bytes, &size) == 0 &&
          std::memcmp(found.bytes, own.bytes, size) == 0);
  });
}

TEST_IN(kAll, a_map_serves_as_well_as_a_table) {
  Options options;
  options.vector_type = FI_AV_MAP;
  options.adjust_hints = [](fi_info& hints) { hints.domain_attr->av_type = FI_AV_MAP; };
  run(2, [&](Rank& rank) {
    Endpoint endpoint(options);
    CHECK_EQ(endpoint.info().domain_attr->av_type, FI_AV_MAP);
    rank.while_waiting = [&] { endpoint.poll(); };
    exercise(endpoint, endpoint.insert(rank.gather(endpoint.name())[1 - rank.index]), 100 * kKiB);
    rank.barrier();
  });
}

TEST_IN(kAll, a_client_finds_its_server_by_node_and_service) {
  const std::string service = free_service();
  for (const uint32_t format : {FI_FORMAT_UNSPEC, FI_SOCKADDR_IN}) {
    run(2, [&](Rank& rank) {
      // Left to themselves, they would take a device each.
      unsetenv("FI_KEEL_IFACE");
      setenv("SLURM_LOCALID", (format == FI_SOCKADDR_IN) == (rank.index == 0) ? "1" : "0", 1);
      Options options;
      options.node = "localhost";
      options.service = service.c_str();
      options.info_flags = rank.index == 0 ? FI_SOURCE : 0;
      options.adjust_hints = [&](fi_info& hints) { hints.addr_format = format; };
      // The client is first, and has to wait for the server to appear.
      if (rank.index == 0) rank.await(1, 1);
      Endpoint endpoint(options);
      Name client = endpoint.name();
      if (rank.index == 0) {
        CHECK_HAS(thrown_by([&] { const Endpoint second(options); }), "Address already in use");
        endpoint.receive_now(FI_ADDR_UNSPEC, &client, sizeof client);
        endpoint.insert(client);
      } else {
        CHECK_EQ(fi_av_insert(endpoint.vector(), endpoint.info().dest_addr, 1, nullptr, 0, nullptr),
                 1);
        Request request;
        endpoint.send(0, &client, sizeof client, 0, request);
        poll_for(endpoint, std::chrono::milliseconds(20));
        rank.reach(1);
        endpoint.wait(request);
      }
      exercise(endpoint, 0, 100 * kKiB);
      CHECK(is_remote_path(endpoint.path(0).path) == !on_shm());
      rank.while_waiting = [&] { endpoint.poll(); };
      rank.barrier();
    });
  }
}

TEST_IN(kShm, another_node_without_verbs_gets_a_plain_answer) {
  run(1, [](Rank&) {
    Endpoint endpoint;
    const CapturedErrors said;
    const fi_addr_t peer = insert_other_node(endpoint);
    Request request;
    endpoint.send(peer, nullptr, 0, 0, request);
    CHECK_EQ(endpoint.outcome(request), FI_EHOSTUNREACH);
    CHECK_HAS(request.error_text,
              "peer 0: the peer is on another node, and FI_KEEL_TRANSPORTS excludes verbs, and "
              "FI_KEEL_TRANSPORTS excludes tcp");
    CHECK_EQ(fi_inject(endpoint.get(), nullptr, 0, peer), -FI_EHOSTUNREACH);
    CHECK_HAS(said.text(), "excludes tcp; FI_KEEL_TRANSPORTS=\"shm\" [host=");
  });
}

TEST_IN(kShm, a_line_is_printed_once_however_many_others_came_before) {
  run(1, [](Rank&) {
    const CapturedErrors said;
    constexpr int kLines = 300;
    for (int line = 0; line < 2 * kLines; ++line) {
      setenv("FI_KEEL_EAGER_LIMIT", ("bad" + std::to_string(line / 2)).c_str(), 1);
      CHECK_HAS(thrown_by([] { Endpoint(); }), "fi_getinfo");
    }
    const std::string text = said.text();
    CHECK_EQ(std::ranges::count(text, '\n'), kLines);
  });
}

TEST_IN(kAll, endpoints_and_domains_of_one_process_talk) {
  run(1, [](Rank&) {
    Endpoint first;
    Endpoint sibling(first, {});
    Endpoint stranger;
    for (Endpoint* other : {&sibling, &stranger}) {
      Bytes out(200 * kKiB, 1);
      Bytes in(out.size(), 0);
      Request requests[2];
      other->receive(FI_ADDR_UNSPEC, in.data(), in.size(), 0, requests[0]);
      first.send(first.insert(other->name()), out.data(), out.size(), 0, requests[1]);
      for (Patience patience("both"); !requests[0].done || !requests[1].done; patience.spend())
        first.poll(), other->poll();
      CHECK(in.has(1) && requests[1].error == 0);
    }
  });
}

TEST_IN(kAll, signal_dispositions_stay_as_they_were) {
  run(2, [](Rank& rank) {
    const auto dispositions = [] {
      std::string all;
      for (int number = 1; number < SIGRTMIN - 2; ++number) {
        struct sigaction action {};
        sigaction(number, nullptr, &action);
        sigset_t mask;
        pthread_sigmask(SIG_BLOCK, nullptr, &mask);
        all += std::to_string(reinterpret_cast<uintptr_t>(action.sa_handler)) +
               (sigismember(&mask, number) != 0 ? "b " : " ");
      }
      return all;
    };
    const std::string before = dispositions();
    {
      Endpoint endpoint;
      join(rank, endpoint);
      exercise(endpoint, 1 - rank.index, 100 * kKiB);
      CHECK_EQ(dispositions(), before);
      rank.barrier();
    }
    CHECK_EQ(dispositions(), before);
  });
}

TEST_IN(kAll, a_forked_child_keeps_its_memory_and_disturbs_nothing) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    Bytes bytes(256 * kKiB, 0);
    for (uint64_t round = 1; round <= 4; ++round) {
      pass(rank, endpoint, bytes.data(), bytes.size(), round);
      const pid_t child = fork();
      if (child == 0) {
        if (!bytes.has(round)) _exit(1);
        fill_pattern(bytes.data(), bytes.size(), 99);
        endpoint.close();
        if (round % 2 == 0) execlp("true", "true", nullptr);
        _exit(0);
      }
      int status = -1;
      rank.wait_until("the child", [&] { return waitpid(child, &status, WNOHANG) == child; });
      CHECK_EQ(status, 0);
    }
    if (on_verbs()) CHECK(endpoint.counter("mr_misses") == 1 && endpoint.counter("mr_hits") == 3);
  });
}

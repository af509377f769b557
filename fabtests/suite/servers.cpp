// Endpoints that are known by an IP address and a port.
#include <arpa/inet.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

// With a null node and service, it is a client.
Options at(uint32_t format, const char* node = nullptr, const char* service = nullptr) {
  // Every rank must then take the same RDMA device.
  if (on_verbs()) unsetenv("FI_KEEL_IFACE");
  Options options;
  options.node = node;
  options.service = service;
  options.info_flags = FI_SOURCE;
  options.caps |= FI_SOURCE;
  options.adjust_hints = [format](fi_info& hints) { hints.addr_format = format; };
  return options;
}

struct Text {
  explicit Text(const std::string& text = "") { text.copy(letters, sizeof letters - 1); }
  char letters[128] = {};
};

// As an RPC library does it: the client's first message says where it is.
void introduce(Endpoint& client, fi_addr_t server) {
  const Name name = client.name();
  client.send_now(server, &name, sizeof name);
}

fi_addr_t admit(Endpoint& server) {
  Name name{};
  server.receive_now(FI_ADDR_UNSPEC, &name, sizeof name);
  return server.insert(name);
}

}  // namespace

TEST_IN(kAll, a_client_that_knows_only_its_servers_text_reaches_it) {
  struct Case {
    uint32_t format;
    const char* node;
    const char* text;
  };
  for (const Case& each : {Case{FI_SOCKADDR_IN, "127.0.0.1", "fi_sockaddr_in://127.0.0.1:"},
                           Case{FI_SOCKADDR_IN6, "::1", "fi_sockaddr_in6://[::1]:"},
                           Case{FI_SOCKADDR, "::1", "fi_sockaddr_in6://[::1]:"}}) {
    const std::string service = free_service();
    run(2, [&](Rank& rank) {
      std::optional<Endpoint> endpoint;
      if (rank.index == 0) endpoint.emplace(at(each.format, each.node, service.c_str()));
      const Text text = rank.gather(Text(endpoint ? text_of(*endpoint, endpoint->name()) : ""))[0];
      CHECK_EQ(text.letters, each.text + service);
      if (rank.index == 1) {
        Options options = at(each.format, text.letters);
        options.info_flags = 0;
        endpoint.emplace(options);
        CHECK_EQ(
            fi_av_insert(endpoint->vector(), endpoint->info().dest_addr, 1, nullptr, 0, nullptr),
            1);
      }
      rank.while_waiting = [&] { endpoint->poll(); };
      rank.index == 0 ? void(admit(*endpoint)) : introduce(*endpoint, 0);
      exercise(*endpoint, 0, 100 * kKiB);
      CHECK(is_remote_path(endpoint->path(0).path) == !on_shm());
      rank.barrier();
    });
  }
}

TEST_IN(kTcp, a_server_listens_at_its_own_address_alone_or_not_at_all) {
  const std::string service = free_service();
  run(1, [&](Rank&) {
    unsetenv("FI_KEEL_TRANSPORTS");
    unsetenv("FI_KEEL_IFACE");
    const int other = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in taken{AF_INET, htons(static_cast<uint16_t>(std::stoi(service))), {}, {}};
    CHECK(inet_pton(AF_INET, "127.0.0.2", &taken.sin_addr) == 1 &&
          bind(other, reinterpret_cast<sockaddr*>(&taken), sizeof taken) == 0 &&
          listen(other, 1) == 0);
    CHECK_HAS(thrown_by([&] { Endpoint(at(FI_SOCKADDR_IN, "127.0.0.2", service.c_str())); }),
              "Address already in use");
    // Mercury opens one domain, and gives each endpoint its own address.
    const Endpoint base(at(FI_SOCKADDR_IN));
    Options options;
    options.before_enable = [&](Endpoint& endpoint) {
      const std::string before = text_of(endpoint, endpoint.name());
      CHECK_EQ(fi_setname(&endpoint.get()->fid, &taken, sizeof taken), -FI_EADDRINUSE);
      CHECK_HAS(text_of(endpoint, endpoint.name()), before.substr(0, before.rfind(':')));
      CHECK(inet_pton(AF_INET, "127.0.0.3", &taken.sin_addr) == 1);
      check(fi_setname(&endpoint.get()->fid, &taken, sizeof taken), "fi_setname");
    };
    Endpoint server(base, options);
    CHECK_EQ(text_of(server, server.name()), "fi_sockaddr_in://127.0.0.3:" + service);
    CHECK_EQ(fi_setname(&server.get()->fid, &taken, sizeof taken), -FI_EOPBADSTATE);
    choose_transport(0);
    Endpoint client(at(FI_SOCKADDR_IN));
    const fi_addr_t peer = client.insert(server.name());
    introduce(client, peer);
    admit(server);
    CHECK_HAS(client.path(peer).reason, "to 127.0.0.3");
  });
}

// Whichever side speaks first, and whether or not the client has seen the old server go.
TEST_IN(kAll | kSleeps, a_server_that_restarts_is_reached_by_the_same_fi_addr) {
  enum class First { client, client_after_noticing, server };
  const std::string service = free_service();
  for (const First first : {First::client, First::client_after_noticing, First::server}) {
    for (const bool is_killed : {false, true}) {
      run(3, [&](Rank& rank) {
        std::optional<Endpoint> client;
        if (rank.index == 0) client.emplace(at(FI_SOCKADDR_IN));
        const Name name = rank.gather(client ? client->name() : Name())[0];
        const Bytes bulk(600 * kKiB, 1);
        Request request;
        if (rank.index != 0) {
          if (rank.index == 2) rank.await(0, 1);
          Endpoint server(at(FI_SOCKADDR_IN, "127.0.0.1", service.c_str()));
          rank.while_waiting = [&] { server.poll(); };
          rank.reach(1);
          const fi_addr_t peer =
              rank.index == 2 && first == First::server ? server.insert(name) : admit(server);
          server.send_now(peer, &rank.index, sizeof rank.index, rank.index);
          if (rank.index == 2) return exercise(server, peer, 100 * kKiB), rank.await(0, 3);
          if (is_killed) server.send(peer, bulk.data(), bulk.size(), 9, request);
          server.receive_now(peer, nullptr, 0, 8);
          rank.reach(2);
          if (is_killed) rank.await(0, 99);
          return;
        }
        const fi_addr_t server = insert_text(*client, "fi_sockaddr_in://127.0.0.1:" + service);
        introduce(*client, server);
        probe(*client, server, is_killed ? 9 : 1, request);
        client->send_now(server, nullptr, 0, 8);
        rank.await(1, 2);
        if (is_killed) rank.kill(1);
        rank.await_end(1);
        if (first == First::client_after_noticing) {
          rank.wait_until("the server's end",
                          [&] { return client->poll(), client->counter("peers_lost") != 0; });
          expect_failure(*client, server, FI_ECONNREFUSED, service.c_str());
        }
        rank.reach(1);
        rank.await(2, 1);
        // What is sent to a server that has just gone is lost with it, and its level says so.
        for (Patience patience("the new server"); first != First::server; patience.check_clock()) {
          send_with(*client, server, &name, sizeof name, 0, request, FI_DELIVERY_COMPLETE);
          if (client->outcome(request) == 0) break;
          CHECK(first == First::client);
        }
        probe(*client, FI_ADDR_UNSPEC, 2, request);
        // The old server's whole message is still there. Its large one is not the new server's to
        // send.
        for (const size_t sender : {1, 2}) {
          size_t index = 0;
          client->receive_now(server, &index, sizeof index, sender);
          CHECK_EQ(index, sender);
        }
        if (is_killed) {
          Bytes room(bulk.size(), 0);
          client->receive(server, room.data(), room.size(), 9, request);
          CHECK_EQ(client->outcome(request), FI_ECONNRESET);
        }
        exercise(*client, server, 100 * kKiB);
        rank.reach(3);
      });
    }
  }
}

TEST_IN(kShm | kTcp, injects_and_receives_for_a_server_that_is_down_fail_until_it_is_back) {
  const std::string service = free_service();
  run(2, [&](Rank& rank) {
    const Options serving = at(FI_SOCKADDR_IN, "127.0.0.1", service.c_str());
    Endpoint endpoint(rank.index == 1 ? serving : at(FI_SOCKADDR_IN));
    rank.while_waiting = [&] { endpoint.poll(); };
    if (rank.index == 1) return admit(endpoint), rank.reach(1), rank.await(0, 99);
    const fi_addr_t peer = insert_text(endpoint, "fi_sockaddr_in://localhost:" + service);
    introduce(endpoint, peer);
    rank.await(1, 1);
    // Posted before the kill: once the death is noticed, a receive gets FI_ECONNREFUSED.
    Request request;
    endpoint.receive(peer, nullptr, 0, 0, request);
    rank.kill(1);
    CHECK_EQ(endpoint.outcome(request), FI_ECONNRESET);
    // A dying process closes its sockets one by one, so its listeners may outlive the link.
    rank.await_end(1);
    for (int time = 0; time < 2; ++time) {
      endpoint.receive(peer, nullptr, 0, 0, request);
      CHECK_EQ(endpoint.outcome(request), FI_ECONNREFUSED);
    }
    CHECK_HAS(thrown_by([&] { endpoint.inject(peer, nullptr, 0, 0); }), "Connection refused");
    Endpoint server(serving);
    endpoint.receive(peer, nullptr, 0, 0, request);
    server.send_now(server.insert(endpoint.name()), nullptr, 0);
    endpoint.wait(request);
  });
}

TEST_IN(kShm | kTcp, two_servers_on_a_node_cannot_share_a_port) {
  run(1, [](Rank&) {
    const std::string service = free_service();
    const Endpoint first(at(FI_SOCKADDR_IN, "127.0.0.2", service.c_str()));
    CHECK_HAS(thrown_by([&] { Endpoint(at(FI_SOCKADDR_IN, "127.0.0.3", service.c_str())); }),
              "Address already in use");
  });
}

TEST_IN(kVerbs, a_server_that_does_not_listen_for_verbs_is_reached_by_tcp) {
  run(1, [](Rank& rank) {
    setenv("FI_KEEL_TRANSPORTS", "verbs,tcp", 1);
    Endpoint server(at(FI_SOCKADDR_IN, "127.0.0.1", "0"));
    Endpoint client(at(FI_SOCKADDR_IN));
    const CapturedErrors said;
    introduce(client, client.insert(server.name()));
    admit(server);
    CHECK_EQ(client.path(0).path, FI_KEEL_PATH_TCP);
    // A warning from the progress thread is printed by a later poll.
    rank.wait_until("the warning", [&] {
      client.poll();
      return said.text().find("falling back from verbs to TCP") != std::string::npos;
    });
  });
}

TEST_IN(kShm | kTcp, a_server_whose_address_is_inserted_anew_is_waited_for_again) {
  run(1, [](Rank& rank) {
    const std::string service = free_service();
    std::optional<Endpoint> server(at(FI_SOCKADDR_IN, "127.0.0.1", service.c_str()));
    const Name name = server->name();
    Endpoint client(at(FI_SOCKADDR_IN));
    fi_addr_t peer = client.insert(name);
    introduce(client, peer);
    admit(*server);
    server.reset();
    rank.wait_until("the server's end",
                    [&] { return client.poll(), client.counter("peers_lost") != 0; });
    check(fi_av_remove(client.vector(), &peer, 1, 0), "fi_av_remove");
    Request request;
    client.send(client.insert(name), nullptr, 0, 0, request);
    poll_for(client, std::chrono::milliseconds(20));
    server.emplace(at(FI_SOCKADDR_IN, "127.0.0.1", service.c_str()));
    client.wait(request);
    server->receive_now(FI_ADDR_UNSPEC, nullptr, 0);
  });
}

TEST_IN(kShm | kTcp, a_server_asks_a_client_for_its_auth_key) {
  run(1, [&](Rank&) {
    Endpoint server(with_auth_key("right", at(FI_SOCKADDR_IN, "127.0.0.1", "0")));
    for (const char* key : {"", "wrong", "right"}) {
      Endpoint client(with_auth_key(key, at(FI_SOCKADDR_IN)));
      const fi_addr_t peer = client.insert(server.name());
      key[0] == 'r' ? introduce(client, peer)
                    : expect_failure(client, peer, FI_EKEYREJECTED, "auth_key");
    }
    admit(server);
    CHECK_EQ(server.counter("messages_received"), 1);
  });
}

// The clients live in batches, each a process. Half close their endpoints, and half are killed.
TEST_IN(kLong | kTcp, a_server_levels_off_over_thousands_of_clients_of_which_half_are_killed) {
  const size_t total = at_scale(2000, 5000);
  constexpr size_t kBatch = 20;
  run(2, [&](Rank& rank) {
    std::optional<Endpoint> server;
    if (rank.index == 0) server.emplace(at(FI_SOCKADDR_IN, "127.0.0.1", "0"));
    const Name name = rank.gather(server ? server->name() : Name())[0];
    const auto live = [&] {
      const Endpoint base(at(FI_SOCKADDR_IN));
      std::vector<std::unique_ptr<Endpoint>> clients;
      for (size_t i = 0; i < kBatch; ++i) {
        Endpoint& client = *clients.emplace_back(std::make_unique<Endpoint>(base, Options()));
        introduce(client, client.insert(name));
        client.receive_now(0, nullptr, 0);
        if (i % 2 == 0) client.close();
      }
      raise(SIGKILL);
    };
    for (size_t done = 0; rank.index == 1 && done < total; done += kBatch) {
      const pid_t child = fork();
      if (child == 0) std::fputs(thrown_by(live).c_str(), stderr), _exit(1);
      int status = 0;
      rank.wait_until("a batch", [&] { return waitpid(child, &status, WNOHANG) == child; });
      CHECK_EQ(status, SIGKILL);
    }
    if (rank.index == 1) return;
    rank.while_waiting = [&] { server->poll(); };
    size_t memory = 0;
    size_t descriptors = 0;
    for (size_t count = 1; count <= total; ++count) {
      fi_addr_t peer = admit(*server);
      server->send_now(peer, nullptr, 0);
      check(fi_av_remove(server->vector(), &peer, 1, 0), "fi_av_remove");
      if (count % 500 != 0) continue;
      rank.wait_until("the clients to be noticed gone", [&] {
        return server->counter("peers_lost") + server->counter("links_released") >= count;
      });
      if (count == at_scale(500, 1500))
        memory = resident_bytes_in_use(), descriptors = count_entries("/proc/self/fd");
    }
    CHECK_THAT(resident_bytes_in_use(), <, memory + 512 * kKiB);
    // Either count may include a short-lived connection.
    rank.wait_until("the descriptors to level off",
                    [&] { return count_entries("/proc/self/fd") <= descriptors; });
    CHECK_THAT(count_entries("/proc/self/fd"), <, 40);
  });
}

TEST_IN(kShm, socket_addresses_are_read_from_text_and_counted_in_ranges) {
  run(1, [](Rank&) {
    const Endpoint endpoint(at(FI_SOCKADDR_IN6));
    const auto entry = [&](fi_addr_t index) {
      Name name{};
      size_t size = sizeof name;
      check(fi_av_lookup(endpoint.vector(), index, &name, &size), "fi_av_lookup");
      return text_of(endpoint, name);
    };
    CHECK_EQ(entry(insert_text(endpoint, "fi_sockaddr://[2001:db8::7]:80/x?y=z")),
             "fi_sockaddr_in6://[2001:db8::7]:80");
    for (const char* bad :
         {"fi_sockaddr_in6://[::1:80", "fi_sockaddr_in6://[::1]80", "fi_sockaddr_in://",
          "fi_sockaddr_in://127.0.0.1:70000", "fi_sockaddr_in6://["})
      CHECK_EQ(fi_av_insertsvc(endpoint.vector(), bad, nullptr, nullptr, 0, nullptr), 0);
    CHECK_EQ(text_of(endpoint, Name()), "(not an address)");

    fi_addr_t indexes[6];
    CHECK_EQ(fi_av_insertsym(endpoint.vector(), "192.0.2.255", 2, "65533", 3, indexes, 0, nullptr),
             6);
    CHECK_EQ(entry(indexes[2]), "fi_sockaddr_in6://[::ffff:192.0.2.255]:65535");
    CHECK_EQ(entry(indexes[3]), "fi_sockaddr_in6://[::ffff:192.0.3.0]:65533");
    CHECK_EQ(fi_av_insertsym(endpoint.vector(), "localhost", 2, "65535", 2, indexes, 0, nullptr),
             1);
    CHECK(indexes[1] == FI_ADDR_NOTAVAIL && indexes[2] == FI_ADDR_NOTAVAIL);
  });
}

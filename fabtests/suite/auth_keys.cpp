// Who may connect to an endpoint that has an auth_key, and what others can learn of it.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

Options keyed_service(const char* key, const std::string& service) {
  Options options;
  options.service = service.c_str();
  options.info_flags = FI_SOURCE;
  return with_auth_key(key, options);
}

void await_input(Rank& rank, int descriptor) {
  pollfd input{descriptor, POLLIN, 0};
  rank.wait_until("input", [&] { return poll(&input, 1, 0) == 1; });
}

// Fails if the message carries a descriptor. Returns "" once the peer has closed the connection.
std::string next_message(Rank& rank, int call) {
  await_input(rank, call);
  std::string text(1000, 0);
  iovec part{text.data(), text.size()};
  msghdr header{};
  header.msg_iov = &part;
  header.msg_iovlen = 1;
  const ssize_t size = recvmsg(call, &header, 0);
  CHECK(size >= 0 && (header.msg_flags & MSG_CTRUNC) == 0);
  return text.substr(0, size);
}

void pass_on(Rank& rank, int from, int to) {
  const std::string text = next_message(rank, from);
  CHECK(!text.empty() && send(to, text.data(), text.size(), 0) > 0);
}

// With a key, a caller keeps its socket until it is answered.
void call_with_few_descriptors(bool as_many_users) {
  const Setting silent = no_async_progress();
  run(7, [&](Rank& rank) {
    if (as_many_users) become_user(some_user() + rank.index);
    Endpoint endpoint(with_auth_key("key"));
    join(rank, endpoint);
    const auto polling = std::exchange(rank.while_waiting, nullptr);
    std::vector<Request> requests(rank.size);
    const Shortage shortage(RLIMIT_NOFILE, 6);
    rank.barrier();
    for (size_t peer = 0; peer < rank.size; ++peer)
      endpoint.send(peer, nullptr, 0, 0, requests[peer]);
    rank.barrier();
    rank.while_waiting = polling;
    for (size_t peer = 0; peer < rank.size; ++peer) endpoint.receive_now(peer, nullptr, 0);
    for (Request& request : requests) endpoint.wait(request);
    CHECK_THAT(endpoint.counter("shortage_retries"), >, 0);
    rank.barrier();
  });
}

}  // namespace

TEST_IN(kAll, endpoints_talk_only_if_their_auth_keys_agree) {
  for (const char* second : {"alpha", "bravo", static_cast<const char*>(nullptr)}) {
    run(2, [&](Rank& rank) {
      Endpoint endpoint(with_auth_key(rank.index == 0 ? "alpha" : second));
      join(rank, endpoint);
      if (second != nullptr && second[0] == 'a') {
        exercise(endpoint, 1 - rank.index, 100 * kKiB);
      } else {
        expect_failure(endpoint, 1 - rank.index, FI_EKEYREJECTED, "auth_key");
        CHECK_EQ(endpoint.counter("peers_connected"), 0);
      }
      rank.barrier();
    });
  }
}

TEST_IN(kContainers, a_server_of_another_user_is_reached_with_its_key_while_it_computes) {
  const std::string service = free_service();
  run(2, [&](Rank& rank) {
    become_user(some_user() + rank.index);
    if (rank.index == 0) {
      Endpoint server(keyed_service("right", service));
      rank.reach(1);
      rank.await(1, 1);
      server.receive_now(FI_ADDR_UNSPEC, nullptr, 0);
      return CHECK_EQ(server.counter("peers_connected"), 1);
    }
    rank.await(0, 1);
    Endpoint stranger(with_auth_key("wrong"));
    expect_failure(stranger, insert_text(stranger, "127.0.0.1", service.c_str()), FI_EKEYREJECTED,
                   "auth_key");
    Endpoint client(with_auth_key("right"));
    const fi_addr_t server = insert_text(client, "127.0.0.1", service.c_str());
    client.send_now(server, nullptr, 0);
    CHECK_EQ(client.path(server).path, FI_KEEL_PATH_SHARED_MEMORY);
    rank.reach(1);
  });
}

// The server connects back with its own challenge, and has no pending operation to drive it.
TEST_IN(kContainers, a_server_that_computes_after_taking_a_call_finishes_its_own) {
  const std::string service = free_service();
  run(2, [&](Rank& rank) {
    become_user(some_user() + rank.index);
    if (rank.index == 0) {
      Endpoint server(keyed_service("right", service));
      rank.reach(1);
      for (Patience patience("a call"); server.counter("peers_connected") == 0; patience.spend())
        server.poll();
      rank.await(1, 1);
      return server.receive_now(FI_ADDR_UNSPEC, nullptr, 0);
    }
    rank.await(0, 1);
    // A nudge would wake the server's thread, and hide that the answer did not.
    const Setting silent = no_async_progress();
    Endpoint client(with_auth_key("right"));
    const fi_addr_t server = insert_text(client, "127.0.0.1", service.c_str());
    Request request;
    client.send(server, nullptr, 0, 0, request);
    for (Patience patience("the send"); !request.done; patience.check_clock()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      client.poll();
    }
    CHECK_EQ(request.error, 0);
    CHECK_EQ(client.path(server).path, FI_KEEL_PATH_SHARED_MEMORY);
    rank.reach(1);
  });
}

// The impostor has the name of a server that is down, and asks one that is up for its answers.
TEST_IN(kContainers, another_user_who_takes_a_servers_name_gets_no_key_and_no_memory) {
  const std::string down = free_service();
  const std::string up = free_service();
  run(2, [&](Rank& rank) {
    become_user(some_user() + rank.index);
    if (rank.index == 0) {
      Endpoint server(keyed_service("right", up));
      Endpoint client(with_auth_key("right"));
      rank.barrier();
      expect_failure(client, insert_text(client, "127.0.0.1", down.c_str()), FI_EKEYREJECTED,
                     "another user");
      CHECK_EQ(server.counter("peers_connected") + client.counter("peers_connected"), 0);
      return rank.barrier();
    }
    const int listener = abstract_socket("keel-service-" + down, SOCK_SEQPACKET, bind);
    CHECK(listen(listener, 10) == 0);
    rank.barrier();
    await_input(rank, listener);
    const int client = accept(listener, nullptr, nullptr);
    const int server = abstract_socket("keel-service-" + up, SOCK_SEQPACKET, connect);
    pass_on(rank, client, server);
    pass_on(rank, server, client);
    CHECK_EQ(next_message(rank, client), "");
    rank.barrier();
  });
}

TEST_IN(kLong, callers_that_await_answers_leave_descriptors_for_accepting) {
  call_with_few_descriptors(false);
}

TEST_IN(kContainers, other_users_that_await_answers_leave_descriptors_for_accepting) {
  call_with_few_descriptors(true);
}

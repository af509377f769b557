// Takes 8-byte messages through each step of the fast path, for scripts/instructions to count.
#include <valgrind/callgrind.h>

#include <cstdio>

#include "client/endpoint.h"

namespace {

using keel::client::Endpoint;

// scripts/instructions divides by their product.
constexpr int kCalls = 64;
constexpr int kRounds = 100;
constexpr int kWarmUpRounds = 10;
constexpr uint64_t kTag = 1;

uint64_t sent = 0;
uint64_t received = 0;
fi_context2 context;
fi_cq_tagged_entry entries[100];

inline void expect(bool holds, const char* what) {
  if (!holds) [[unlikely]]
    throw keel::client::Failure(what);
}

// Each of these is counted whole, its own loop included.
[[gnu::noinline]] void count_post(fid_ep* endpoint, fi_addr_t from) {
  for (int i = 0; i < kCalls; ++i)
    expect(fi_trecv(endpoint, &received, 8, nullptr, from, kTag, 0, &context) == 0, "fi_trecv");
}

[[gnu::noinline]] void count_send(fid_ep* endpoint, fi_addr_t to) {
  for (int i = 0; i < kCalls; ++i)
    expect(fi_tinjectdata(endpoint, &sent, 8, 0, to, kTag) == 0, "fi_tinjectdata");
}

[[gnu::noinline]] void count_deliver(fid_cq* queue) {
  keel::client::Patience patience("the messages");
  for (ssize_t left = kCalls; left > 0; patience.spend())
    left -= std::max<ssize_t>(fi_cq_read(queue, entries, std::size(entries)), 0);
}

[[gnu::noinline]] void count_idle(fid_cq* queue) {
  for (int i = 0; i < kCalls; ++i) fi_cq_read(queue, entries, std::size(entries));
}

[[gnu::noinline]] void count_peek(fid_ep* endpoint, fid_cq* queue, fi_addr_t from) {
  for (int i = 0; i < kCalls; ++i) {
    const fi_msg_tagged call{nullptr, nullptr, 0, from, kTag, 0, &context, 0};
    fi_cq_err_entry error{};
    fi_trecvmsg(endpoint, &call, FI_PEEK | FI_COMPLETION);
    fi_cq_read(queue, entries, 1);
    expect(fi_cq_readerr(queue, &error, 0) == 1 && error.err == FI_ENOMSG, "a missed peek");
  }
}

}  // namespace

int main() try {
  Endpoint sender;
  Endpoint receiver;
  const fi_addr_t to = sender.insert(receiver.name());
  const fi_addr_t from = receiver.insert(sender.name());
  keel::client::Request arrival;
  keel::client::Request departure;
  receiver.receive(from, &received, 8, kTag, arrival);
  sender.send(to, &sent, 8, kTag, departure);
  for (keel::client::Patience patience("a link"); !arrival.done || !departure.done;
       patience.spend()) {
    sender.poll();
    receiver.poll();
  }

  for (int round = -kWarmUpRounds; round < kRounds; ++round) {
    if (round == 0) CALLGRIND_ZERO_STATS;
    ++sent;
    count_post(receiver.get(), from);
    count_send(sender.get(), to);
    count_deliver(receiver.queue());
    expect(received == sent, "the wrong data was received");
    count_idle(receiver.queue());
    count_peek(receiver.get(), receiver.queue(), from);
    sender.poll();
  }
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}

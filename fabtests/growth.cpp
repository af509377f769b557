// keel-growth COUNT: cancels operations and closes regions beside COUNT others, for
// scripts/instructions to count.
#include <cstdio>
#include <deque>

#include "client/endpoint.h"

namespace {

using namespace keel::client;

constexpr size_t kCounted = 100;

void cancel_middle(Endpoint& endpoint, std::deque<Request>& requests, size_t first, size_t count) {
  for (size_t i = first; i < first + count; ++i)
    check(fi_cancel(&endpoint.get()->fid, &requests[requests.size() / 2 + i]), "fi_cancel");
}

[[gnu::noinline]] void count_receives(Endpoint& endpoint, std::deque<Request>& requests) {
  cancel_middle(endpoint, requests, 1, kCounted);
  for (size_t i = 0; i <= kCounted; ++i) endpoint.outcome(requests[requests.size() / 2 + i]);
}

[[gnu::noinline]] void count_sends(Endpoint& sender, Endpoint& receiver,
                                   std::deque<Request>& requests) {
  cancel_middle(sender, requests, 1, kCounted);
  for (Patience patience("the cancellations"); !requests[requests.size() / 2 + kCounted].done;
       patience.spend())
    receiver.poll(), sender.poll();
}

[[gnu::noinline]] void count_regions(std::vector<Owned<fid_mr>>& regions) { regions.clear(); }

}  // namespace

int main(int argc, char** argv) try {
  const size_t count = argc == 2 ? std::stoul(argv[1]) : 0;
  if (count < 3 * kCounted) throw Failure("usage: keel-growth COUNT, with at least 300");
  std::deque<Request> receives(count);
  std::deque<Request> sends(count);
  std::vector<std::byte> bytes(size_t{64} << 10);
  Endpoint sender;
  Endpoint receiver(sender, {});
  const fi_addr_t to = sender.insert(receiver.name());

  for (size_t i = 0; i < count; ++i) {
    sender.receive(i % 2 == 0 ? FI_ADDR_UNSPEC : to, nullptr, 0, i, receives[i]);
    sender.send(to, bytes.data(), bytes.size(), i, sends[i]);
    receiver.poll();
  }
  for (Patience patience("the sends"); sender.counter("messages_received") != count;
       patience.spend())
    sender.poll(), receiver.poll();

  // The first cancel indexes all that are there, and is not counted.
  cancel_middle(sender, receives, 0, 1);
  count_receives(sender, receives);
  cancel_middle(sender, sends, 0, 1);
  count_sends(sender, receiver, sends);
  for (const auto* requests : {&receives, &sends})
    if ((*requests)[count / 2 + kCounted].error != FI_ECANCELED) throw Failure("not cancelled");

  // A receive that names a peer makes keel keep an entry for it.
  for (size_t i = 0; i < count; ++i) {
    const std::string text = "fi_keel://5/1/1/" + std::to_string(i + 1) + "/0/127.0.0.1";
    fi_addr_t peer = 0;
    check(fi_av_insertsvc(receiver.vector(), text.c_str(), nullptr, &peer, 0, nullptr), "insert");
    check(fi_trecv(receiver.get(), nullptr, 0, nullptr, peer, 0, 0, nullptr), "fi_trecv");
  }
  std::vector<Owned<fid_mr>> regions(kCounted);
  for (Window window{}; Owned<fid_mr> & region : regions)
    region = sender.open_region(bytes.data(), 1, FI_REMOTE_WRITE, window);
  count_regions(regions);
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}

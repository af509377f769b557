#include "bench/checked.h"

#include <utility>

#include "client/pattern.h"

namespace keel::bench {
namespace {

using namespace client;

// An odd number, so that the bytes are not aligned.
constexpr size_t kGuardBytes = 61;
constexpr uint64_t kGuardSeed = 0x9a4d;
constexpr uint64_t kRemoteData = 0x0123456789abcdef;

class GuardedBytes {
 public:
  GuardedBytes(size_t size, uint64_t seed) : bytes_(size + 2 * kGuardBytes), size_(size) {
    fill_pattern(bytes_.data(), kGuardBytes, kGuardSeed);
    fill_pattern(data(), size, seed);
    fill_pattern(data() + size, kGuardBytes, kGuardSeed);
  }

  std::byte* data() { return &bytes_[kGuardBytes]; }
  bool has(uint64_t seed) {
    return has_pattern(bytes_.data(), kGuardBytes, kGuardSeed) &&
           has_pattern(data(), size_, seed) && has_pattern(data() + size_, kGuardBytes, kGuardSeed);
  }

 private:
  std::vector<std::byte> bytes_;
  const size_t size_;
};

// Both sides do the same, at the same time.
class Checks {
 public:
  Checks(Endpoint& endpoint, fi_addr_t peer, size_t size)
      : endpoint_(endpoint), peer_(peer), size_(size) {}

  void messages();
  void rma();
  void atomics();

 private:
  using Call = std::function<ssize_t(std::byte* data, Request& request)>;

  void expect(bool condition, const char* operation) const {
    if (!condition)
      throw std::runtime_error(std::string("WRONG DATA after ") + operation + " of " +
                               std::to_string(size_) + " bytes");
  }
  template <class Value>
  Value trade(const Value& own) {
    Value theirs{};
    Request request;
    endpoint_.receive(peer_, &theirs, sizeof theirs, 0, request);
    endpoint_.send_now(peer_, &own, sizeof own, 0);
    endpoint_.wait(request);
    return theirs;
  }
  void meet() { trade(char{}); }
  // Returns the receive's completion.
  Request exchange(const char* operation, bool is_expected, const Call& send, const Call& receive);

  Endpoint& endpoint_;
  const fi_addr_t peer_;
  const size_t size_;
  uint64_t seed_ = 0;
};

Request Checks::exchange(const char* operation, bool is_expected, const Call& send,
                         const Call& receive) {
  GuardedBytes out(size_, ++seed_);
  GuardedBytes in(size_, 0);
  Request sent;
  Request received;
  const auto post = [&] {
    endpoint_.start(operation, received, [&] { return receive(in.data(), received); });
  };
  if (is_expected) {
    post();
    meet();
  }
  endpoint_.start(operation, sent, [&] { return send(out.data(), sent); });
  if (!is_expected) {
    meet();
    post();
  }
  endpoint_.wait(received);
  endpoint_.wait(sent);
  expect(in.has(seed_) && out.has(seed_) && received.entry.len == size_, operation);
  return received;
}

void Checks::messages() {
  fid_ep* ep = endpoint_.get();
  const Call tagged_send = [&](std::byte* data, Request& request) {
    return fi_tsend(ep, data, size_, nullptr, peer_, 1, &request);
  };
  const Call tagged_receive = [&](std::byte* data, Request& request) {
    return fi_trecv(ep, data, size_, nullptr, peer_, 1, 0, &request);
  };
  exchange("a tagged message", true, tagged_send, tagged_receive);
  exchange("an unexpected message", false, tagged_send, tagged_receive);
  exchange(
      "a message in two pieces", true,
      [&](std::byte* data, Request& request) {
        const iovec pieces[] = {{data, size_ / 3}, {data + size_ / 3, size_ - size_ / 3}};
        return fi_sendv(ep, pieces, nullptr, 2, peer_, &request);
      },
      [&](std::byte* data, Request& request) {
        return fi_recv(ep, data, size_, nullptr, peer_, &request);
      });
  const Request delivered = exchange(
      "a message with CQ data", true,
      [&](std::byte* data, Request& request) {
        const iovec piece{data, size_};
        const fi_msg_tagged call{&piece, nullptr, 1, peer_, 1, 0, &request, kRemoteData};
        return fi_tsendmsg(ep, &call, FI_COMPLETION | FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA);
      },
      tagged_receive);
  expect(delivered.entry.data == kRemoteData, "a message with CQ data");
  if (size_ > endpoint_.info().tx_attr->inject_size) return;
  exchange(
      "an inject", true,
      [&](std::byte* data, Request& request) {
        request.done = true;
        return fi_tinject(ep, data, size_, peer_, 1);
      },
      tagged_receive);
}

void Checks::rma() {
  GuardedBytes exposed(size_, ++seed_);
  Window window{};
  const auto region =
      endpoint_.open_region(exposed.data(), size_, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
  window = trade(window);
  GuardedBytes in(size_, 0);
  Request request;
  endpoint_.read(peer_, in.data(), size_, window, request);
  endpoint_.wait(request);
  expect(in.has(seed_), "an RMA read");
  // A write with CQ data needs the target's process, and one without may not.
  for (const bool has_data : {false, true}) {
    GuardedBytes out(size_, ++seed_);
    endpoint_.start("an RMA write", request, [&] {
      return has_data ? fi_writedata(endpoint_.get(), out.data(), size_, nullptr, kRemoteData,
                                     peer_, window.address, window.key, &request)
                      : fi_write(endpoint_.get(), out.data(), size_, nullptr, peer_, window.address,
                                 window.key, &request);
    });
    endpoint_.wait(request);
    meet();
    expect(exposed.has(seed_), "an RMA write");
    meet();
  }
  for (Patience patience("CQ data"); endpoint_.unclaimed.empty(); patience.spend())
    endpoint_.poll();
  expect(std::exchange(endpoint_.unclaimed, {}).front().entry.data == kRemoteData,
         "an RMA write with CQ data");
}

void Checks::atomics() {
  fid_ep* ep = endpoint_.get();
  const size_t count = size_ / sizeof(uint64_t);
  size_t most = 0;
  check(fi_compare_atomicvalid(ep, FI_UINT64, FI_CSWAP, &most), "fi_compare_atomicvalid");
  if (count == 0 || count > most) return;
  using Words = std::vector<uint64_t>;
  const auto times = [&](uint64_t factor) {
    Words words(count);
    for (size_t i = 0; i < count; ++i) words[i] = factor * pattern_word(1, i);
    return words;
  };
  const Words once = times(1);
  const Words thrice = times(3);
  Words exposed = once;
  Words fetched(count);
  Window at{};
  const auto region = endpoint_.open_region(exposed.data(), count * sizeof(uint64_t),
                                            FI_REMOTE_READ | FI_REMOTE_WRITE, at);
  at = trade(at);
  Request request;
  const auto run = [&](const std::function<ssize_t()>& call) {
    endpoint_.start("an atomic", request, call);
    endpoint_.wait(request);
  };
  run([&] {
    return fi_atomic(ep, once.data(), count, nullptr, peer_, at.address, at.key, FI_UINT64, FI_SUM,
                     &request);
  });
  run([&] {
    return fi_fetch_atomic(ep, once.data(), count, nullptr, fetched.data(), nullptr, peer_,
                           at.address, at.key, FI_UINT64, FI_SUM, &request);
  });
  expect(fetched == times(2), "a fetching atomic");
  run([&] {
    return fi_compare_atomic(ep, once.data(), count, nullptr, thrice.data(), nullptr,
                             fetched.data(), nullptr, peer_, at.address, at.key, FI_UINT64,
                             FI_CSWAP, &request);
  });
  meet();
  expect(fetched == thrice && exposed == once, "a compare-and-swap");
}

}  // namespace

void check_operations(Endpoint& endpoint, fi_addr_t peer, size_t size) {
  Checks checks(endpoint, peer, size);
  checks.messages();
  if (size != 0) checks.rma();
  checks.atomics();
}

}  // namespace keel::bench

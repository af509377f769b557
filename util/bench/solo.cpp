// Work that needs no partner, or brings its own.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <latch>
#include <numeric>
#include <system_error>

#include "bench/footprint.h"
#include "bench/two_sided.h"
#include "bench/worker.h"
#include "client/job.h"

namespace keel::bench {
namespace {

using client::Endpoint;
using client::Request;

// Messages to self, matched in reverse against `depth` receives or unexpected messages.
double matches(const client::Options& options, const std::string& work, size_t depth,
               size_t steps) {
  Endpoint endpoint(options);
  const fi_addr_t self = endpoint.insert(endpoint.name());
  const fi_addr_t source = work.ends_with("any-source") ? FI_ADDR_UNSPEC : self;
  // As in MPI, "any tag" still names the communicator, which here is what tells messages apart.
  const unsigned shift = work.ends_with("any-tag") ? 32 : 0;
  const uint64_t ignore = (uint64_t{1} << shift) - 1;
  const bool unexpected = work.starts_with("unexpected");
  // One request and one buffer serve all, so that the provider's memory traffic is what grows.
  Request request;
  uint64_t received = 0;
  const auto send = [&](uint64_t i) { endpoint.inject(self, &i, sizeof i, i << shift); };
  const auto receive = [&](uint64_t i) {
    endpoint.receive(source, &received, sizeof received, i << shift, request, ignore);
  };

  const double time = time_steps(steps, [&] {
    for (uint64_t i = 0; i < depth; ++i) {
      unexpected ? send(i) : receive(i);
      if (unexpected) endpoint.poll();
    }
    for (uint64_t i = depth; i-- > 0;) {
      request.done = false;
      unexpected ? receive(i) : send(i);
      endpoint.wait(request);
      expect_data(received == i);
    }
  });
  return time / static_cast<double>(depth);
}

double token_hops(const client::Options& options, size_t ranks, size_t steps) {
  return client::job_result(ranks, [&](client::Rank& rank) {
    client::pin_to_core(rank.index % 2);
    Endpoint endpoint(options);
    join(rank, endpoint);
    uint64_t token = 0;
    const double time = time_steps(steps, [&] {
      if (rank.index != 0) endpoint.receive_now(rank.index - 1, &token, sizeof token);
      endpoint.inject((rank.index + 1) % ranks, &token, sizeof token, 0);
      if (rank.index == 0) endpoint.receive_now(ranks - 1, &token, sizeof token);
    });
    rank.barrier();
    return time / static_cast<double>(ranks);
  });
}

// Runs `body(index)` on a thread for each core in turn, and returns the slowest one's result.
template <class Body>
double on_threads(size_t count, Body body) {
  std::latch start(static_cast<ptrdiff_t>(count));
  std::vector<std::future<double>> results;
  results.reserve(count);
  for (size_t index = 0; index < count; ++index)
    results.push_back(std::async(std::launch::async, [&, index] {
      client::pin_to_core(index);
      start.arrive_and_wait();
      return body(index);
    }));
  double slowest = 0;
  for (std::future<double>& result : results) slowest = std::max(slowest, result.get());
  return slowest;
}

// Each thread has its own endpoint and queue, so only the domain can come between them.
double threaded_windows(client::Options options, size_t threads, bool share_domain, size_t steps) {
  options.adjust_hints = [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; };
  std::vector<Endpoint> endpoints;
  endpoints.reserve(threads);
  while (endpoints.size() < threads)
    share_domain && !endpoints.empty() ? endpoints.emplace_back(endpoints.front(), options)
                                       : endpoints.emplace_back(options);
  return on_threads(threads, [&](size_t index) {
    Endpoint& endpoint = endpoints[index];
    const fi_addr_t self = endpoint.insert(endpoint.name());
    Request requests[kWindow];
    uint64_t received = 0;
    uint64_t sent = 0;
    const double time = time_steps(steps, [&] {
      for (Request& request : requests) {
        endpoint.receive(self, &received, sizeof received, 0, request);
        endpoint.inject(self, &++sent, sizeof sent, 0);
      }
      endpoint.wait(requests[kWindow - 1]);
      expect_data(received == sent);
    });
    return time / kWindow;
  });
}

// The least that any message takes: each side writes a word on a line that the other polls.
double bare_lines(size_t steps) {
  struct alignas(128) Line {
    std::atomic<uint64_t> round{0};
  };
  Line lines[2];
  return on_threads(2, [&](size_t own) {
    uint64_t round = 0;
    const double time = time_steps(steps, [&] {
      ++round;
      if (own == 0) lines[0].round.store(round, std::memory_order_relaxed);
      for (unsigned polls = 1; lines[1 - own].round.load(std::memory_order_relaxed) != round;
           ++polls)
        if (polls % 65536 == 0) std::this_thread::yield();
      if (own == 1) lines[1].round.store(round, std::memory_order_relaxed);
    });
    return time / 2;
  });
}

class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(descriptor_); }
  int get() const { return descriptor_; }

 private:
  const int descriptor_;
};

// The least that a message over TCP takes: each side polls one socket on loopback.
double bare_sockets(size_t size, size_t steps) {
  const auto must = [](auto result) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), "a bare socket");
    return result;
  };
  const Socket listener(must(socket(AF_INET, SOCK_STREAM, 0)));
  sockaddr_in place{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t length = sizeof place;
  const int on = 1;
  must(bind(listener.get(), address, length));
  must(listen(listener.get(), 1));
  must(getsockname(listener.get(), address, &length));
  const Socket first(must(socket(AF_INET, SOCK_STREAM, 0)));
  must(connect(first.get(), address, length));
  const Socket second(must(accept(listener.get(), nullptr, nullptr)));
  return client::job_result(2, [&](client::Rank& rank) {
    client::pin_to_core(rank.index);
    const int own = rank.index == 0 ? first.get() : second.get();
    must(setsockopt(own, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    const Buffer buffer(size, 0);
    const double time = time_steps(steps, [&] {
      if (rank.index == 0) must(send(own, buffer.data(), size, 0));
      for (size_t done = 0; done < size;) {
        const ssize_t got = recv(own, buffer.data() + done, size - done, MSG_DONTWAIT);
        if (got >= 0 || errno != EAGAIN) done += static_cast<size_t>(must(got));
      }
      if (rank.index == 1) must(send(own, buffer.data(), size, 0));
    });
    return time / 2;
  });
}

// A shared page counts once, divided among those who have touched it.
double own_kib() {
  return kib_in("/proc/self/smaps_rollup", "Pss:") + kib_in("/proc/self/status", "VmPTE:");
}

// The mean growth of a rank while each pair swaps enough, of each kind, to use all of its rings.
double crowd_cost(const client::Options& options, size_t ranks) {
  return client::job_result(ranks, [&](client::Rank& rank) {
    constexpr std::pair<size_t, size_t> kTraffic[] = {{8, 128}, {1024, 64}, {32 << 10, 4}};
    const Buffer out(32 << 10, 1);
    const Buffer in(32 << 10, 0);
    std::vector<Request> requests(256);
    rank.barrier();
    const double before = own_kib();
    rank.barrier();
    Endpoint endpoint(options);
    join(rank, endpoint);
    for (size_t distance = 1; distance < ranks; ++distance) {
      size_t started = 0;
      for (const auto& [size, count] : kTraffic) {
        for (size_t i = 0; i < count; ++i) {
          endpoint.receive((rank.index + ranks - distance) % ranks, in.data(), size, 0,
                           requests[started++]);
          endpoint.send((rank.index + distance) % ranks, out.data(), size, 0, requests[started++]);
        }
        while (started != 0) endpoint.wait(requests[--started]);
      }
      in.expect(1);
    }
    rank.barrier();
    const std::vector<double> costs = rank.gather(own_kib() - before);
    return std::accumulate(costs.begin(), costs.end(), 0.0) / static_cast<double>(ranks);
  });
}

double lifetimes(const client::Options& options, size_t steps) {
  return client::job_result(2, [&](client::Rank& rank) {
    client::pin_to_core(rank.index);
    return time_steps(steps, [&] {
      Endpoint endpoint(options);
      join(rank, endpoint);
      char token = 0;
      endpoint.send_now(1 - rank.index, &token, 1);
      endpoint.receive_now(1 - rank.index, &token, 1);
      rank.while_waiting = nullptr;
    });
  });
}

double cache_hits(const client::Options& options, size_t entries) {
  const Endpoint endpoint(options);
  fi_keel_cache_trial trial{sizeof trial, entries, 0, 0, 0, {}};
  client::check(endpoint.domain_extension().try_cache(endpoint.domain(), &trial), "try_cache");
  return trial.works != 0 ? trial.hit_nanoseconds : -1;
}

}  // namespace

double run_solo(const client::Options& options, const std::string& work, size_t size,
                size_t steps) {
  // Other providers search lists, which would take hours at these depths.
  if (options.provider != "keel") return -1;
  if (work.starts_with("posted") || work.starts_with("unexpected"))
    return matches(options, work, size, steps);
  if (work == "token-ring") return token_hops(options, size, steps);
  if (work.starts_with("threads"))
    return threaded_windows(options, size, work == "threads-together", steps);
  if (work == "bare-line") return bare_lines(steps);
  if (work == "bare-socket") return bare_sockets(size, steps);
  if (work == "crowd-cost") return crowd_cost(options, size);
  if (work == "lifetime") return lifetimes(options, steps);
  if (work == "cache-hit") return cache_hits(options, size);
  return -1;
}

}  // namespace keel::bench

// Work that needs no partner, or brings its own.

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
      if (received != i) throw std::runtime_error("WRONG DATA was received");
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
  if (work == "lifetime") return lifetimes(options, steps);
  if (work == "cache-hit") return cache_hits(options, size);
  return -1;
}

}  // namespace keel::bench

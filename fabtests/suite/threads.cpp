// The endpoints of one domain, each under its own lock. ThreadSanitizer runs these too.
#include <future>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

Options thread_safe(fi_progress progress) {
  Options options;
  options.wait_object = FI_WAIT_FD;
  options.adjust_hints = [progress](fi_info& hints) {
    hints.domain_attr->threading = FI_THREAD_SAFE;
    hints.domain_attr->data_progress = progress;
  };
  return options;
}

}  // namespace

// They share the regions, the cache and the device, and open and close beside each other's traffic.
TEST_IN(kAll, threads_with_an_endpoint_each_share_a_domain) {
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    run(1, [&](Rank&) {
      const Options options = thread_safe(progress);
      const Endpoint base(options);
      constexpr size_t kThreads = 4;
      const size_t lives = large(5, 1);
      std::vector<std::promise<Name>> names(kThreads * lives);
      std::vector<std::future<void>> threads;
      for (size_t thread = 0; thread < kThreads; ++thread) {
        threads.push_back(std::async(std::launch::async, [&, thread] {
          for (size_t life = 0; life < lives; ++life) {
            Endpoint endpoint(base, options);
            names[life * kThreads + thread].set_value(endpoint.name());
            std::future<Name> partner = names[life * kThreads + (thread ^ 1)].get_future();
            CHECK(partner.wait_for(std::chrono::seconds(90)) == std::future_status::ready);
            exercise(endpoint, endpoint.insert(partner.get()), 100 * kKiB);
            CHECK_THAT(endpoint.counter("messages_sent"), >, 0);
          }
        }));
      }
      for (auto& thread : threads) thread.get();
      CHECK_EQ(base.counter("rma_operations"), 6 * kThreads * lives);
    });
  }
}

TEST_IN(kShm | kTcp, threads_sleep_on_a_queue_and_a_counter_that_their_endpoints_share) {
  run(1, [](Rank&) {
    const Endpoint base(thread_safe(FI_PROGRESS_MANUAL));
    const auto counter = open_counter(base);
    constexpr size_t kThreads = 3;
    constexpr uint64_t kRounds = 300;
    std::vector<Owned<fid_ep>> endpoints;
    for (size_t i = 0; i < kThreads; ++i) {
      const Owned<fid_ep>& endpoint =
          endpoints.emplace_back(opened<fid_ep>("fi_endpoint", [&](fid_ep** object) {
            return fi_endpoint(base.domain(), const_cast<fi_info*>(&base.info()), object, nullptr);
          }));
      check(fi_ep_bind(endpoint.get(), &base.vector()->fid, 0), "fi_ep_bind");
      check(fi_ep_bind(endpoint.get(), &base.queue()->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
      check(fi_ep_bind(endpoint.get(), &counter->fid, FI_RECV), "fi_ep_bind");
      check(fi_enable(endpoint.get()), "fi_enable");
      Name name{};
      size_t size = sizeof name;
      check(fi_getname(&endpoint->fid, &name, &size), "fi_getname");
      CHECK_EQ(base.insert(name), i);
    }
    std::vector<uint64_t> received(kThreads * kRounds);
    std::vector<std::future<void>> threads;
    for (size_t own = 0; own < kThreads; ++own) {
      threads.push_back(std::async(std::launch::async, [&, own] {
        for (uint64_t round = 0; round < kRounds; ++round) {
          fid_ep* endpoint = endpoints[own].get();
          check(fi_trecv(endpoint, &received[own * kRounds + round], 8, nullptr, FI_ADDR_UNSPEC, 0,
                         0, nullptr),
                "fi_trecv");
          // Long enough for the others to fall asleep.
          if (round % 16 == own) std::this_thread::sleep_for(std::chrono::microseconds(300));
          const auto inject = [&] {
            return fi_tinject(endpoint, &round, sizeof round, (own + 1) % kThreads, 0);
          };
          ssize_t result = inject();
          // A first message waits for the TCP handshake, which the sleeping threads must drive.
          for (Patience patience("a connection"); result == -FI_EAGAIN && round == 0 && on_tcp();
               patience.spend())
            result = inject();
          check(result, "fi_tinject");
          CHECK_EQ(fi_cntr_wait(counter.get(), (round + 1) * kThreads, 60000), 0);
        }
      }));
      threads.push_back(std::async(std::launch::async, [&] {
        fi_cq_tagged_entry entry;
        for (uint64_t round = 0; round < kRounds; ++round)
          CHECK_EQ(fi_cq_sread(base.queue(), &entry, 1, nullptr, 60000), 1);
      }));
    }
    for (auto& thread : threads) thread.get();
    for (size_t i = 0; i < received.size(); ++i) CHECK_EQ(received[i], i % kRounds);
  });
}

// Atomics through the interface. The unit tests check the arithmetic of every pair.
#include "fabtests/suite/suite.h"

using namespace keel::test;

TEST_IN(kAll, local_and_remote_peers_lose_no_update_to_one_counter) {
  run(3, [](Rank& rank) {
    // Rank 2 reaches rank 0 by shared memory, and rank 1 by the transport under test.
    if (rank.index != 1 && !on_shm()) unsetenv("FI_KEEL_TRANSPORTS");
    Endpoint endpoint;
    join(rank, endpoint);
    const Shared shared(rank, endpoint, 8, 0);
    const uint64_t rounds = large(3000, at_scale(50, 200));
    const uint64_t one = 1;
    uint64_t sum = 0;
    for (uint64_t round = 0; round < rounds; ++round) {
      uint64_t previous = 0;
      Request request;
      endpoint.fetch_add(0, one, previous, shared.at(0), request);
      endpoint.wait(request);
      sum += previous - pattern_word(0, 0);
    }
    // Each value from 0 up was fetched exactly once.
    const std::vector<uint64_t> sums = rank.gather(sum);
    CHECK_EQ(sums[0] + sums[1] + sums[2], 3 * rounds * (3 * rounds - 1) / 2);
    if (rank.index != 0)
      CHECK(is_remote_path(endpoint.path(0).path) == (!on_shm() && rank.index == 1));
    rank.barrier();
  });
}

TEST_IN(kAll, atomics_of_each_form_keep_their_order) {
  run_pair([](Rank& rank, Endpoint& endpoint) {
    size_t most = 0;
    check(fi_compare_atomicvalid(endpoint.get(), FI_DOUBLE, FI_CSWAP, &most),
          "fi_compare_atomicvalid");
    const Shared shared(rank, endpoint, most * sizeof(double), 0);
    if (rank.index == 1) return rank.await(0, 1);
    const uint64_t address = shared.at(1).address;
    const uint64_t key = shared.at(1).key;
    std::vector<double> operand(most, 1.5);
    std::vector<double> compare(most, 4.5);
    compare[1] = 0;
    std::vector<double> before(most);
    std::vector<double> after(most);
    Request requests[3];
    fid_ep* handle = endpoint.get();
    endpoint.retry("fi_inject_atomic", [&] {
      return fi_inject_atomic(handle, operand.data(), most, 1, address, key, FI_DOUBLE,
                              FI_ATOMIC_WRITE);
    });
    operand.assign(most, 3);
    const fi_ioc parts[] = {{operand.data(), 1}, {operand.data() + 1, most - 1}};
    check(fi_atomicv(handle, parts, nullptr, 2, 1, address, key, FI_DOUBLE, FI_PROD, &requests[0]),
          "fi_atomicv");
    check(fi_compare_atomic(handle, operand.data(), most, nullptr, compare.data(), nullptr,
                            before.data(), nullptr, 1, address, key, FI_DOUBLE, FI_CSWAP,
                            &requests[1]),
          "fi_compare_atomic");
    check(fi_fetch_atomic(handle, nullptr, most, nullptr, after.data(), nullptr, 1, address, key,
                          FI_DOUBLE, FI_ATOMIC_READ, &requests[2]),
          "fi_fetch_atomic");
    for (Request& request : requests) endpoint.wait(request);
    rank.reach(1);
    for (size_t i = 0; i < most; ++i) CHECK(before[i] == 4.5 && after[i] == (i == 1 ? 4.5 : 3));
    CHECK(requests[0].entry.flags == (FI_ATOMIC | FI_WRITE) &&
          requests[2].entry.flags == (FI_ATOMIC | FI_READ));

    CHECK_EQ(fi_atomic(handle, operand.data(), most + 1, nullptr, 1, address, key, FI_DOUBLE,
                       FI_SUM, nullptr),
             -FI_EMSGSIZE);
    CHECK_EQ(
        fi_atomic(handle, operand.data(), 1, nullptr, 1, address, key, FI_DOUBLE, FI_BOR, nullptr),
        -FI_EOPNOTSUPP);
    fi_atomic_attr limits{};
    CHECK(fi_query_atomic(endpoint.domain(), FI_INT16, FI_MSWAP, &limits, FI_COMPARE_ATOMIC) == 0 &&
          limits.size == 2);
  });
}

TEST_IN(kShm, an_atomic_count_that_overflows_is_refused) {
  run(1, {}, [](Rank& rank, Endpoint& endpoint) {
    const Shared shared(rank, endpoint, 16, 1);
    const Window window = shared.at(0);
    uint64_t operands[] = {1, 1};
    // Times 8, these wrap round to 8 and to 0.
    for (const size_t count : {(size_t{1} << 61) + 1, size_t{1} << 61}) {
      CHECK_EQ(fi_atomic(endpoint.get(), operands, count, nullptr, 0, window.address, window.key,
                         FI_UINT64, FI_SUM, nullptr),
               -FI_EMSGSIZE);
    }
    Request request;
    endpoint.fetch_add(0, operands[0], operands[1], {UINT64_MAX - 3, window.key}, request);
    CHECK(endpoint.outcome(request) == FI_EACCES && shared.bytes.has(1));
  });
}

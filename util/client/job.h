// Runs a function in several processes on this node, which can wait for each other.
#pragma once

#include <sys/types.h>

#include <cstring>
#include <functional>
#include <type_traits>
#include <vector>

#include "client/endpoint.h"

namespace keel::client {

constexpr std::chrono::seconds kJobLimit{300};

struct Board;

class Rank {
 public:
  static constexpr size_t kLargestValue = 2048;

  Rank(Board& board, size_t rank, size_t ranks) : index(rank), size(ranks), board_(board) {}

  const size_t index;
  const size_t size;
  // Called while waiting, to drive progress. Without it a rank naps.
  std::function<void()> while_waiting;

  void barrier();
  // Every rank's value, by rank.
  template <class Value>
  std::vector<Value> gather(const Value& value) {
    static_assert(std::is_trivially_copyable_v<Value> && sizeof value <= kLargestValue);
    std::memcpy(slot(index), &value, sizeof value);
    barrier();
    std::vector<Value> values(size);
    for (size_t rank = 0; rank < size; ++rank) std::memcpy(&values[rank], slot(rank), sizeof value);
    barrier();
    return values;
  }

  // Steps only go up. Unlike a barrier, they work when other ranks have ended.
  void reach(uint64_t step);
  uint64_t step_of(size_t rank) const;
  void await(size_t rank, uint64_t step);
  void wait_until(const char* awaited, const std::function<bool()>& condition) const;

  pid_t pid_of(size_t rank) const;
  // The job does not count that rank's death by SIGKILL as a failure.
  void kill(size_t rank);
  void await_end(size_t rank);

 private:
  void* slot(size_t rank) const;

  Board& board_;
  uint64_t barriers_ = 0;
};

// Throws the first failure of any rank, after ending the others.
void run_job(size_t ranks, const std::function<void(Rank&)>& body,
             std::chrono::seconds limit = kJobLimit);

// Runs a job and returns what its first rank returned.
void run_job_into(size_t ranks, void* result, size_t size,
                  const std::function<void(Rank&, void*)>& body, std::chrono::seconds limit);
template <class Body>
auto job_result(size_t ranks, Body body, std::chrono::seconds limit = kJobLimit) {
  decltype(body(std::declval<Rank&>())) result{};
  static_assert(std::is_trivially_copyable_v<decltype(result)>);
  run_job_into(
      ranks, &result, sizeof result,
      [&](Rank& rank, void* shared) {
        const auto own = body(rank);
        if (rank.index == 0) std::memcpy(shared, &own, sizeof own);
      },
      limit);
  return result;
}

// Pins this process to the n-th core that it may use.
void pin_to_core(size_t nth);

// Inserts every rank's address, so that fi_addr_t equals rank, and has waits drive the endpoint.
void join(Rank& rank, Endpoint& endpoint);

}  // namespace keel::client

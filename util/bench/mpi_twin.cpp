// keel-bench's workloads over MPI. Build it with the mpicxx under test, and give its launch command
// to keel-bench --launch. The rows for a pair need exactly two ranks.
#define OMPI_SKIP_MPICXX 1
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "bench/computing.h"
#include "bench/footprint.h"

namespace {

using keel::bench::Buffer;
using keel::bench::expect_data;
using keel::bench::expect_filled;
using keel::bench::time_steps;

struct World {
  World() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }

  int rank = 0;
  int size = 0;
};

class MpiMessenger {
 public:
  explicit MpiMessenger(int rank) : rank_(rank) {}

  bool is_first() const { return rank_ == 0; }
  void send(const void* data, size_t size, size_t tag) {
    MPI_Isend(data, static_cast<int>(size), MPI_BYTE, 1 - rank_, static_cast<int>(tag),
              MPI_COMM_WORLD, &requests_.emplace_back());
  }
  void receive(void* data, size_t size, size_t tag) {
    MPI_Irecv(data, static_cast<int>(size), MPI_BYTE, 1 - rank_, static_cast<int>(tag),
              MPI_COMM_WORLD, &requests_.emplace_back());
  }
  void probe(size_t tag) const {
    MPI_Probe(1 - rank_, static_cast<int>(tag), MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  void wait_all() {
    MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
    requests_.clear();
  }

 private:
  const int rank_;
  std::vector<MPI_Request> requests_;
};

double strided_ping_pong(const World& world, size_t size, size_t steps) {
  constexpr int kBlock = 64;
  const size_t blocks = size / kBlock;
  MPI_Datatype type = MPI_DATATYPE_NULL;
  MPI_Type_vector(static_cast<int>(blocks), kBlock, 2 * kBlock, MPI_BYTE, &type);
  MPI_Type_commit(&type);
  const Buffer buffer(2 * size, world.rank == 0 ? 1 : 2);
  const double time = time_steps(steps, [&] {
    if (world.rank == 0) MPI_Send(buffer.data(), 1, type, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffer.data(), 1, type, 1 - world.rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (world.rank == 1) MPI_Send(buffer.data(), 1, type, 0, 0, MPI_COMM_WORLD);
  });
  MPI_Type_free(&type);
  const Buffer sent(2 * size, 1);
  for (size_t at = 0; at < blocks * 2 * kBlock; at += size_t{2} * kBlock)
    expect_data(std::memcmp(buffer.data() + at, sent.data() + at, kBlock) == 0);
  return time / 2;
}

// On the program's own memory, since an MPI maps a window that it allocates into every rank.
double one_sided(const World& world, const std::string& name, size_t size, size_t steps) {
  const bool is_target_busy = name.starts_with("busy-");
  const std::string work = name.substr(is_target_busy ? 5 : 0);
  const bool writes = work == "write";
  const Buffer exposed(size, writes ? 0 : 1);
  const Buffer local(size, writes ? 1 : 0);
  const int count = static_cast<int>(size);
  MPI_Win window = MPI_WIN_NULL;
  MPI_Win_create(exposed.data(), count, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  uint64_t expected = keel::client::pattern_word(1, 0);
  const auto step = [&, adds = work == "fetch-add"] {
    const uint64_t one = 1;
    uint64_t previous = 0;
    adds     ? MPI_Fetch_and_op(&one, &previous, MPI_UINT64_T, 1, 0, MPI_SUM, window)
    : writes ? MPI_Put(local.data(), count, MPI_BYTE, 1, 0, count, MPI_BYTE, window)
             : MPI_Get(local.data(), count, MPI_BYTE, 1, 0, count, MPI_BYTE, window);
    MPI_Win_flush(1, window);
    expect_data(!adds || previous == expected++);
  };
  const auto meet = [] { MPI_Barrier(MPI_COMM_WORLD); };
  const bool is_first = world.rank == 0;
  if (is_first) MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
  const double time = is_target_busy
                          ? keel::bench::access_to_busy_target(is_first, steps, meet, step)
                      : is_first ? time_steps(steps, step)
                                 : 0;
  if (is_first) MPI_Win_unlock(1, window);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_free(&window);
  if (work == (world.rank == 0 ? "read" : "write")) (writes ? exposed : local).expect(1);
  return time;
}

double allreduces(const World& world, size_t size, size_t steps) {
  std::vector<int64_t> own(size / sizeof(int64_t));
  std::vector<int64_t> sums(own.size());
  int64_t round = 0;
  return time_steps(steps, [&] {
    std::ranges::fill(own, ++round);
    MPI_Allreduce(own.data(), sums.data(), static_cast<int>(own.size()), MPI_INT64_T, MPI_SUM,
                  MPI_COMM_WORLD);
    expect_data(sums[0] == round * world.size &&
                std::equal(sums.begin() + 1, sums.end(), sums.begin()));
  });
}

double alltoalls(const World& world, size_t block, size_t steps) {
  const Buffer out(block * world.size, 0);
  const Buffer in(block * world.size, 0);
  const int count = static_cast<int>(block);
  unsigned char round = 0;
  return time_steps(steps, [&] {
    std::memset(out.data(), ++round + world.rank, block * world.size);
    MPI_Alltoall(out.data(), count, MPI_BYTE, in.data(), count, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < world.size; ++from)
      expect_filled(in.data() + from * block, block, round + from);
  });
}

double token_hops(const World& world, size_t steps) {
  const int next = (world.rank + 1) % world.size;
  const int previous = (world.rank + world.size - 1) % world.size;
  int token = 0;
  int round = 0;
  const double time = time_steps(steps, [&] {
    ++round;
    if (world.rank == 0) MPI_Send(&round, 1, MPI_INT, next, 0, MPI_COMM_WORLD);
    MPI_Recv(&token, 1, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (world.rank != 0) MPI_Send(&token, 1, MPI_INT, next, 0, MPI_COMM_WORLD);
    expect_data(token == round);
  });
  return time / world.size;
}

double mean_resident_kib(const World& world) {
  const double own = keel::bench::kib_in("/proc/self/status", "VmRSS:");
  double sum = 0;
  MPI_Reduce(&own, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
  return sum / world.size;
}

// Negative for work that this job cannot do.
double run(const World& world, const std::string& work, size_t size, size_t steps) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (work == "barrier") return time_steps(steps, [] { MPI_Barrier(MPI_COMM_WORLD); });
  if (work == "allreduce") return allreduces(world, size, steps);
  if (work == "alltoall") return alltoalls(world, size, steps);
  if (work == "resident") return mean_resident_kib(world);
  if (work == "token-ring" && size == static_cast<size_t>(world.size))
    return token_hops(world, steps);
  if (world.size != 2) return -1;
  if (work == "strided") return strided_ping_pong(world, size, steps);
  if (work == "read" || work == "write" || work == "fetch-add" || work.starts_with("busy-"))
    return one_sided(world, work, size, steps);
  MpiMessenger link(world.rank);
  if (work.starts_with("overlap-"))
    return keel::bench::overlap(link, work == "overlap-send", size, steps);
  if (work == "exchange") return keel::bench::exchange_beside_computing(link, size, steps);
  return keel::bench::run_two_sided(link, work, size, steps);
}

struct Order {
  char work[32];
  size_t size;
  size_t steps;
};

// The other ranks nap meanwhile, because other contenders are using their cores.
Order next_order(const World& world) {
  Order order{};
  if (world.rank == 0 && std::scanf("%31s %zu %zu", order.work, &order.size, &order.steps) != 3)
    order = {};
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(&order, sizeof order, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;)
    usleep(std::max(5000, 1000 * world.size));
  return order;
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const World world;
  for (Order order = next_order(world); order.steps != 0; order = next_order(world)) {
    const double figure = run(world, order.work, order.size, order.steps);
    if (world.rank == 0) std::printf("result %f\n", figure);
    std::fflush(stdout);
  }
  MPI_Finalize();
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

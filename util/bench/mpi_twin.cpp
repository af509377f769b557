// keel-bench's two-sided workloads over MPI. Build it with the mpicxx under test, and give its
// two-rank launch command to keel-bench --launch.
#define OMPI_SKIP_MPICXX 1
#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

#include "bench/two_sided.h"

namespace {

class MpiMessenger {
 public:
  MpiMessenger() { MPI_Comm_rank(MPI_COMM_WORLD, &rank_); }

  bool is_first() const { return rank_ == 0; }
  void send(const void* data, size_t size, size_t tag) {
    MPI_Isend(data, static_cast<int>(size), MPI_BYTE, 1 - rank_, static_cast<int>(tag),
              MPI_COMM_WORLD, &requests_.emplace_back());
  }
  void receive(void* data, size_t size, size_t tag) {
    MPI_Irecv(data, static_cast<int>(size), MPI_BYTE, 1 - rank_, static_cast<int>(tag),
              MPI_COMM_WORLD, &requests_.emplace_back());
  }
  void wait_all() {
    MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
    requests_.clear();
  }

 private:
  int rank_ = 0;
  std::vector<MPI_Request> requests_;
};

struct Order {
  char work[32];
  size_t size;
  size_t steps;
};

// The second rank naps meanwhile, because other contenders are using its core.
Order next_order(bool is_first) {
  Order order{};
  if (is_first && std::scanf("%31s %zu %zu", order.work, &order.size, &order.steps) != 3)
    order = {};
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibcast(&order, sizeof order, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;)
    usleep(5000);
  return order;
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  MpiMessenger link;
  for (Order order = next_order(link.is_first()); order.steps != 0;
       order = next_order(link.is_first())) {
    const double time = keel::bench::run_two_sided(link, order.work, order.size, order.steps);
    if (link.is_first()) std::printf("result %f\n", time);
    std::fflush(stdout);
  }
  MPI_Finalize();
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

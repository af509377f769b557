/* A million small messages to a rank that is slow to take them must not fill its memory. That rank
 * then probes its peer, which has finalized by then. */
#include <mpi.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { kMessages = 1000000, kMostGrowthKib = 16 << 10 };

static long peak_kib(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

int main(int argc, char** argv) {
  int rank = 0, found = 0;
  long wrong = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const long before = peak_kib();
  /* Long enough for the sender to use up its credit, whatever the two ranks' speeds. */
  if (rank == 0) usleep(300000);
  for (long i = 0, number = 0; i < kMessages; ++i) {
    if (rank == 1) MPI_Send(&i, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD);
    if (rank != 0) continue;
    MPI_Recv(&number, 1, MPI_LONG, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    wrong += number != i;
    for (const double end = MPI_Wtime() + 1e-6; MPI_Wtime() < end;) continue;
  }
  const long growth = peak_kib() - before;
  for (const double end = MPI_Wtime() + 1; rank == 0 && !found && MPI_Wtime() < end;)
    MPI_Iprobe(1, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
  printf("rank %d grew by %ld KiB; %ld wrong, %d too many\n", rank, growth, wrong, found);
  MPI_Finalize();
  return growth > kMostGrowthKib || wrong != 0 || found;
}

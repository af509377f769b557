/* Small messages from all other ranks to one that is slow to take them must not fill its memory,
 * though it also polls a receive that nothing matches. It then probes a peer that has finalized. */
#include <mpi.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { kMessages = 450000, kMostRanks = 8, kMostGrowthKib = 16 << 10 };

static long peak_kib(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

int main(int argc, char** argv) {
  int rank = 0, ranks = 0, found = 0;
  long wrong = 0, next[kMostRanks] = {0}, message[6] = {0};
  MPI_Request unmatched = MPI_REQUEST_NULL;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks > kMostRanks) MPI_Abort(MPI_COMM_WORLD, 2);
  const long before = peak_kib();
  for (; rank != 0 && message[0] < kMessages; ++message[0])
    MPI_Send(message, 6, MPI_LONG, 0, 0, MPI_COMM_WORLD);
  if (rank == 0) {
    MPI_Irecv(NULL, 0, MPI_LONG, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &unmatched);
    /* Long enough for the senders to use up their credit, whatever the ranks' speeds. */
    usleep(300000);
    for (long left = (long)kMessages * (ranks - 1); left > 0; --left) {
      MPI_Status status;
      MPI_Recv(message, 6, MPI_LONG, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &status);
      wrong += message[0] != next[status.MPI_SOURCE]++;
      for (const double end = MPI_Wtime() + 1e-6; MPI_Wtime() < end;)
        MPI_Test(&unmatched, &found, MPI_STATUS_IGNORE);
    }
    MPI_Cancel(&unmatched);
    MPI_Wait(&unmatched, MPI_STATUS_IGNORE);
  }
  const long growth = peak_kib() - before;
  for (const double end = MPI_Wtime() + 1; rank == 0 && !found && MPI_Wtime() < end;)
    MPI_Iprobe(1, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
  printf("rank %d grew by %ld KiB; %ld wrong, %d too many\n", rank, growth, wrong, found);
  MPI_Finalize();
  return growth > kMostGrowthKib || wrong != 0 || found;
}

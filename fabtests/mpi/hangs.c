/* Jobs for keel-info --job to look at. None of them ends.
 *
 *   hangs CASE DIRECTORY    each rank first writes its PID to a file there, named by its rank
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { kLarge = 2 << 20, kPostedAhead = 99 };
static char out[kLarge], in[kLarge];
static int rank, ranks, next, last;

static void receive_from(int source, int tag) {
  MPI_Recv(in, 4, MPI_CHAR, source, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void compute(double seconds) {
  for (const double end = MPI_Wtime() + seconds; MPI_Wtime() < end;) continue;
}

static void cycle(void) { receive_from(next, 42); }
static void sends(void) { MPI_Send(out, kLarge, MPI_CHAR, next, 5, MPI_COMM_WORLD); }
static void synchronous(void) { MPI_Ssend(out, 4, MPI_CHAR, next, 5, MPI_COMM_WORLD); }

static void barrier(void) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == last) pause();
  MPI_Barrier(MPI_COMM_WORLD);
}

static void communicator(void) {
  MPI_Comm twin;
  MPI_Comm_dup(MPI_COMM_WORLD, &twin);
  if (rank == 0) MPI_Send(out, 4, MPI_CHAR, last, 7, twin);
  if (rank == last) receive_from(0, 7);
  MPI_Barrier(MPI_COMM_WORLD);
}

/* The next two are healthy, though their receives form a cycle at every look. */
static void testing(void) {
  MPI_Request request;
  MPI_Irecv(in, 4, MPI_CHAR, next, kPostedAhead, MPI_COMM_WORLD, &request);
  for (int is_done = 0; !is_done; compute(200e-6)) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void exchange(int size, useconds_t delay_of_last) {
  static char unused[4];
  MPI_Request request;
  MPI_Irecv(unused, 4, MPI_CHAR, next, kPostedAhead, MPI_COMM_WORLD, &request);
  for (int is_done = 0; !is_done; MPI_Test(&request, &is_done, MPI_STATUS_IGNORE)) {
    if (rank == last) usleep(delay_of_last);
    MPI_Sendrecv(out, size, MPI_CHAR, (rank + ranks / 2) % ranks, 1, in, size, MPI_CHAR,
                 (rank + ranks - ranks / 2) % ranks, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
  }
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void small(void) { exchange(8, 0); }
static void late(void) { exchange(kLarge, 200000); }

int main(int count, char** arguments) {
  static const struct {
    const char* name;
    void (*run)(void);
  } kCases[] = {{"cycle", cycle},     {"sends", sends}, {"synchronous", synchronous},
                {"barrier", barrier}, {"small", small}, {"communicator", communicator},
                {"testing", testing}, {"late", late}};
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  next = (rank + 1) % ranks;
  last = ranks - 1;
  char name[16];
  snprintf(name, sizeof name, "%d", rank);
  FILE* file = count == 3 && chdir(arguments[2]) == 0 ? fopen(name, "w") : NULL;
  if (file != NULL && fprintf(file, "%d\n", getpid()) > 0 && fclose(file) == 0)
    for (size_t each = 0; each < sizeof kCases / sizeof *kCases; ++each)
      if (strcmp(arguments[1], kCases[each].name) == 0) kCases[each].run();
  fprintf(stderr, "rank %d: a bad argument, or the case has ended\n", rank);
  return MPI_Abort(MPI_COMM_WORLD, 1);
}

/* A program that depends on which ranks share a node, as many do. Each rank also sends 1 MiB to
 * every other, so that the counters show each pair's path. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

enum { kCount = (1 << 20) / sizeof(int), kNameSize = 256 };

static int rank, size;

static void fail(int line, const char* condition) {
  fprintf(stderr, "rank %d, line %d: %s\n", rank, line, condition);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static int count_neighbours(void) {
  char own[kNameSize] = "";
  char(*names)[kNameSize] = calloc((size_t)size, kNameSize);
  int count = 0;
  gethostname(own, kNameSize - 1);
  MPI_Allgather(own, kNameSize, MPI_CHAR, names, kNameSize, MPI_CHAR, MPI_COMM_WORLD);
  for (int i = 0; i < size; ++i) count += strcmp(own, names[i]) == 0;
  free(names);
  return count;
}

static void shared_window(void) {
  MPI_Comm node;
  MPI_Win window;
  MPI_Aint bytes = 0;
  int members = 0, place = 0, unit = 0;
  int *own = NULL, *first = NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &members);
  MPI_Comm_rank(node, &place);
  CHECK(members == count_neighbours());
  MPI_Win_allocate_shared(sizeof(int), 1, MPI_INFO_NULL, node, &own, &window);
  MPI_Win_shared_query(window, 0, &bytes, &unit, &first);
  *own = place + 1;
  MPI_Win_fence(0, window);
  for (int i = 0; i < members; ++i) CHECK(first[i] == i + 1);
  MPI_Win_free(&window);
  MPI_Comm_free(&node);
}

/* An MPI maps such a window within a node, and must keep it atomic with other nodes' access. */
static void allocated_window(void) {
  MPI_Win window;
  long* counter = NULL;
  MPI_Win_allocate(sizeof(long), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
  *counter = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_lock_all(0, window);
  for (long added = 0, guess = 0, found = 0; added < 10; guess = found) {
    const long next = guess + 1;
    MPI_Compare_and_swap(&next, &guess, &found, MPI_LONG, 0, 0, window);
    MPI_Win_flush(0, window);
    added += found == guess;
  }
  MPI_Win_unlock_all(window);
  MPI_Win_fence(0, window);
  CHECK(rank != 0 || *counter == 10L * size);
  MPI_Win_free(&window);
}

static void every_pair(void) {
  static int out[kCount], in[kCount];
  for (int i = 0; i < kCount; ++i) out[i] = i * size + rank;
  for (int step = 1; step < size; ++step) {
    const int from = (rank + size - step) % size;
    MPI_Sendrecv(out, kCount, MPI_INT, (rank + step) % size, 0, in, kCount, MPI_INT, from, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < kCount; ++i) CHECK(in[i] == i * size + from);
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  every_pair();
  /* MPICH can be told that no ranks share a node. */
  if (argc < 2 || strcmp(argv[1], "--apart") != 0) shared_window();
  allocated_window();
  MPI_Finalize();
  return 0;
}

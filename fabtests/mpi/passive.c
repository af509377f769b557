/* Programs that need progress from a rank which makes no MPI call, or none that polls. Rank 1 is
 * that rank. It computes until rank 0 says through a file that it is done, so no case is timed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kSize = 1 << 20, kSmallSends = 1000 };

static int rank;
/* The latest step of each rank. */
static volatile int* steps;
static int step;

static void expect(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "rank %d: %s\n", rank, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/* A barrier that MPI knows nothing of. The job's own time limit is its deadline. */
static void meet_outside(void) {
  steps[rank] = ++step;
  while (steps[1 - rank] < step) usleep(1000);
}

static void expect_filled(const char* data, char value) {
  expect(data[0] == value && memcmp(data, data + 1, kSize - 1) == 0, "wrong bytes");
}

/* Rank 1 polls a window that MPI has allocated, and so need not poll keel. */
static void get_from_a_rank_that_polls_elsewhere(void) {
  MPI_Win shared, own;
  long *word, value = 10 + rank, seen = 0;
  MPI_Win_allocate(sizeof *word, sizeof *word, MPI_INFO_NULL, MPI_COMM_WORLD, &word, &shared);
  MPI_Win_create(&value, sizeof value, sizeof value, MPI_INFO_NULL, MPI_COMM_WORLD, &own);
  *word = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  meet_outside();
  if (rank == 0) {
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, own);
    MPI_Get(&seen, 1, MPI_LONG, 1, 0, 1, MPI_LONG, own);
    MPI_Win_unlock(1, own);
    expect(seen == 11, "the get is wrong");
  }
  do {
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, shared);
    MPI_Fetch_and_op(&value, &seen, MPI_LONG, 1, 0, rank == 0 ? MPI_REPLACE : MPI_NO_OP, shared);
    MPI_Win_unlock(1, shared);
  } while (rank == 1 && seen == 0);
  MPI_Win_free(&own);
  MPI_Win_free(&shared);
}

static void put_to_a_rank_that_spins_on_its_memory(void) {
  static volatile long flag;
  const long raised = 1;
  MPI_Win window;
  MPI_Win_create((void*)&flag, sizeof flag, sizeof flag, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
  meet_outside();
  if (rank == 0) {
    MPI_Put(&raised, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window);
    MPI_Win_flush(1, window);
  }
  while (rank == 1 && flag == 0) MPI_Win_sync(window);
  meet_outside();
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
}

static int is_stopped(int pid) {
  char path[64], state = 0;
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  FILE* file = fopen(path, "r");
  expect(file != NULL && fscanf(file, "%*d %*s %c", &state) == 1, "cannot read the peer's state");
  fclose(file);
  return state == 'T';
}

/* Only a device can serve these. */
static void put_and_get_at_a_rank_that_is_stopped(char* data) {
  static char exposed[kSize];
  int pid = getpid();
  MPI_Win window;
  MPI_Bcast(&pid, 1, MPI_INT, 1, MPI_COMM_WORLD);
  MPI_Win_create(exposed, kSize, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
  for (char value = 1; value <= 2; ++value) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) continue;
    /* The first round opens whatever the MPI opens at first use. */
    if (value == 2) {
      kill(pid, SIGSTOP);
      while (!is_stopped(pid)) usleep(1000);
    }
    memset(data, value, kSize);
    MPI_Put(data, 8, MPI_BYTE, 1, 0, 8, MPI_BYTE, window);
    MPI_Put(data + 8, kSize - 8, MPI_BYTE, 1, 8, kSize - 8, MPI_BYTE, window);
    MPI_Win_flush(1, window);
    memset(data, 0, kSize);
    MPI_Get(data, kSize, MPI_BYTE, 1, 0, kSize, MPI_BYTE, window);
    MPI_Win_flush(1, window);
    expect_filled(data, value);
    kill(pid, SIGCONT);
  }
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
}

static void receive_from_a_rank_that_computes(char* data, char value) {
  MPI_Request request = MPI_REQUEST_NULL;
  memset(data, rank == 1 ? value : 0, kSize);
  if (rank == 1) MPI_Isend(data, kSize, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
  if (rank == 0) MPI_Recv(data, kSize, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  meet_outside();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  expect_filled(data, value);
}

static void start_small_sends_to_a_rank_that_computes(void) {
  static MPI_Request requests[kSmallSends];
  static int numbers[kSmallSends];
  meet_outside();
  for (int i = 0; rank == 0 && i < kSmallSends; ++i) {
    numbers[i] = i;
    MPI_Isend(&numbers[i], 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &requests[i]);
  }
  meet_outside();
  for (int i = 0; i < kSmallSends; ++i) {
    if (rank == 0) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Recv(&numbers[i], 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    expect(numbers[i] == i, "a small message is wrong");
  }
}

/* Its sender goes straight on to MPI_Finalize. */
static void receive_a_send_whose_request_was_freed(char* data) {
  MPI_Request request;
  memset(data, rank, kSize);
  if (rank == 1) {
    MPI_Isend(data, kSize, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
    return;
  }
  usleep(300000);
  MPI_Recv(data, kSize, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  expect_filled(data, 1);
}

/* The argument is a file that does not exist yet. --stops is for ranks that a device joins. */
int main(int argc, char** argv) {
  static char private[kSize];
  char* shared = mmap(NULL, kSize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const int file = argc >= 2 ? open(argv[1], O_RDWR | O_CREAT, 0600) : -1;
  expect(file >= 0 && ftruncate(file, 2 * sizeof *steps) == 0, "usage: passive FILE [--stops]");
  steps = mmap(NULL, 2 * sizeof *steps, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  expect(steps != MAP_FAILED && shared != MAP_FAILED, "cannot map");

  receive_from_a_rank_that_computes(private, 1);
  receive_from_a_rank_that_computes(private, 2);
  receive_from_a_rank_that_computes(shared, 3);
  get_from_a_rank_that_polls_elsewhere();
  put_to_a_rank_that_spins_on_its_memory();
  if (argc > 2) put_and_get_at_a_rank_that_is_stopped(private);
  start_small_sends_to_a_rank_that_computes();
  receive_a_send_whose_request_was_freed(private);
  MPI_Finalize();
  return 0;
}

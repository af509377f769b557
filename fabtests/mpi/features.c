/* The MPI features that reach a provider, in C so that every MPI can run them. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

enum { kLarge = 40000, kThreadMessages = 50 };
static const int kCounts[] = {1, 2000, kLarge};

static int rank, size, left, right;
static int out[kLarge], in[kLarge];

static void fail(int line, const char* condition) {
  fprintf(stderr, "rank %d, line %d: %s\n", rank, line, condition);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void fill(int* data, int count, int seed) {
  for (int i = 0; i < count; ++i) data[i] = seed * 100000 + i;
}

static int holds(const int* data, int count, int seed) {
  for (int i = 0; i < count; ++i)
    if (data[i] != seed * 100000 + i) return 0;
  return 1;
}

static void send_modes(int count) {
  int (*const modes[])(const void*, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend,
                                                                              MPI_Bsend, MPI_Rsend};
  for (int mode = 0; mode < 4; ++mode) {
    MPI_Request request;
    MPI_Status status;
    fill(out, count, 10 * rank + mode);
    MPI_Irecv(in, kLarge, MPI_INT, mode % 2 ? left : MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD,
              &request);
    MPI_Barrier(MPI_COMM_WORLD);
    modes[mode](out, count, MPI_INT, right, mode, MPI_COMM_WORLD);
    MPI_Wait(&request, &status);
    CHECK(holds(in, count, 10 * left + mode) && status.MPI_SOURCE == left &&
          status.MPI_TAG == mode);
  }
  MPI_Request both[2];
  MPI_Recv_init(in, count, MPI_INT, left, 5, MPI_COMM_WORLD, &both[0]);
  MPI_Send_init(out, count, MPI_INT, right, 5, MPI_COMM_WORLD, &both[1]);
  for (int round = 0; round < 2; ++round) {
    MPI_Status statuses[2];
    fill(out, count, rank + round);
    MPI_Startall(2, both);
    MPI_Waitall(2, both, statuses);
    CHECK(holds(in, count, left + round));
  }
  MPI_Request_free(&both[0]);
  MPI_Request_free(&both[1]);
}

static void probes_and_cancel(int count) {
  MPI_Request request;
  MPI_Status status;
  MPI_Message message;
  int number = 0;
  fill(out, count, rank);
  MPI_Isend(out, count, MPI_INT, right, 7, MPI_COMM_WORLD, &request);
  MPI_Probe(MPI_ANY_SOURCE, 7, MPI_COMM_WORLD, &status);
  MPI_Get_count(&status, MPI_INT, &number);
  CHECK(number == count && status.MPI_SOURCE == left);
  MPI_Mprobe(left, 7, MPI_COMM_WORLD, &message, &status);
  MPI_Iprobe(left, 7, MPI_COMM_WORLD, &number, &status);
  MPI_Mrecv(in, count, MPI_INT, &message, &status);
  CHECK(!number && holds(in, count, left));
  MPI_Wait(&request, &status);

  MPI_Irecv(in, count, MPI_INT, left, 99, MPI_COMM_WORLD, &request);
  MPI_Cancel(&request);
  MPI_Wait(&request, &status);
  MPI_Test_cancelled(&status, &number);
  CHECK(number);
  MPI_Barrier(MPI_COMM_WORLD);
}

/* Few blocks travel as an iov, and many are packed. */
static void derived_types(int blocks) {
  const int block = kLarge / 2 / blocks;
  MPI_Datatype strided;
  MPI_Type_vector(blocks, block, 2 * block, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  fill(out, kLarge, rank);
  fill(in, kLarge, 77);
  MPI_Sendrecv(out, 1, strided, right, 0, in, 1, strided, left, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
  for (int i = 0; i < kLarge; ++i) CHECK(in[i] == (i / block % 2 ? 77 : left) * 100000 + i);
  MPI_Type_free(&strided);
}

static void collectives(int count) {
  fill(out, count, rank);
  MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  CHECK(holds(in, count, size - 1));
  MPI_Bcast(out, count, MPI_INT, 1, MPI_COMM_WORLD);
  CHECK(holds(out, count, 1));
  const int share =
      (count + size - 1) / size <= kLarge / size ? (count + size - 1) / size : kLarge / size;
  for (long peer = 0; peer < size; ++peer) fill(out + peer * share, share, rank * size + (int)peer);
  MPI_Alltoall(out, share, MPI_INT, in, share, MPI_INT, MPI_COMM_WORLD);
  for (long peer = 0; peer < size; ++peer)
    CHECK(holds(in + peer * share, share, (int)peer * size + rank));
}

/* The window holds an array, then a counter. */
static void windows(int dynamic, int count) {
  const MPI_Aint bytes = (MPI_Aint)sizeof(int) * (kLarge + 1);
  int* memory = calloc(kLarge + 1, sizeof(int));
  MPI_Aint* bases = calloc((size_t)size, sizeof(MPI_Aint));
  MPI_Aint base = 0;
  MPI_Win window;
  if (dynamic) {
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_attach(window, memory, bytes);
    MPI_Get_address(memory, &base);
  } else {
    MPI_Win_create(memory, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  }
  MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, MPI_COMM_WORLD);

  fill(out, count, rank);
  MPI_Win_fence(0, window);
  MPI_Put(out, count, MPI_INT, right, bases[right], count, MPI_INT, window);
  MPI_Win_fence(0, window);
  MPI_Accumulate(out, count, MPI_INT, right, bases[right], count, MPI_INT, MPI_SUM, window);
  MPI_Win_fence(0, window);
  MPI_Get(in, count, MPI_INT, right, bases[right], count, MPI_INT, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  for (int i = 0; i < count; ++i)
    CHECK(in[i] == 2 * out[i] && memory[i] == 2 * (left * 100000 + i));

  const MPI_Aint counter = bases[0] + (MPI_Aint)sizeof(int) * kLarge;
  const int one = 1;
  const int total = 10 * size;
  int previous = 0;
  int winners = 0;
  MPI_Win_lock_all(0, window);
  for (int i = 0; i < 10; ++i) {
    MPI_Fetch_and_op(&one, &previous, MPI_INT, 0, counter, MPI_SUM, window);
    MPI_Win_flush(0, window);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Compare_and_swap(&one, &total, &previous, MPI_INT, 0, counter, window);
  MPI_Win_unlock_all(window);
  const int won = previous == total;
  MPI_Allreduce(&won, &winners, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  CHECK(winners == 1);

  if (dynamic) MPI_Win_detach(window, memory);
  MPI_Win_free(&window);
  free(bases);
  free(memory);
}

static void* receive_all(void* unused) {
  for (int i = 0; i < kThreadMessages; ++i) {
    MPI_Recv(in, kLarge, MPI_INT, MPI_ANY_SOURCE, 11, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(in, kCounts[i % 3], i));
  }
  return unused;
}

static void receiving_thread(void) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, receive_all, NULL) == 0);
  for (int i = 0; i < kThreadMessages; ++i) {
    fill(out, kCounts[i % 3], i);
    MPI_Send(out, kCounts[i % 3], MPI_INT, right, 11, MPI_COMM_WORLD);
  }
  pthread_join(thread, NULL);
}

int main(int argc, char** argv) {
  static char attached[8 * sizeof out];
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  CHECK(level == MPI_THREAD_MULTIPLE);
  left = (rank + size - 1) % size;
  right = (rank + 1) % size;
  MPI_Buffer_attach(attached, sizeof attached);
  for (int i = 0; i < 3; ++i) {
    send_modes(kCounts[i]);
    probes_and_cancel(kCounts[i]);
    collectives(kCounts[i]);
    windows(0, kCounts[i]);
    if (argc < 2 || strcmp(argv[1], "--no-dynamic-windows") != 0) windows(1, kCounts[i]);
  }
  derived_types(2);
  derived_types(1000);
  receiving_thread();
  MPI_Finalize();
  return 0;
}

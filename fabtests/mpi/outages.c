/* Checked traffic around a ring of ranks, while its network fails.
 *
 *   outages resets N           until the connections on FI_KEEL_PORT_RANGE have been reset N times
 *   outages run COMMAND...     until rank 0 has got through these shell commands
 *   outages large COMMAND...   the same, with messages of 2 MiB too
 */
#include <mpi.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { kKinds = 4, kLargest = 1 << 21, kMostDescriptors = 512 };
static const int kSizes[kKinds] = {8, 3000, 70000, kLargest};
static unsigned char out[kKinds][kLargest], in[kKinds][kLargest];
static int rank, ranks, rounds;
static long* total;
static MPI_Win window;

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "rank %d, round %d: %s\n", rank, rounds, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static unsigned char byte_of(int sender, int index) {
  return (unsigned char)(index + (index >> 8) + 7 * rounds + 31 * sender);
}

static int is_keels(int descriptor, int (*name_of)(int, struct sockaddr*, socklen_t*)) {
  const char* range = getenv("FI_KEEL_PORT_RANGE");
  struct sockaddr_in6 name = {0};
  socklen_t size = sizeof name;
  char* last = NULL;
  if (range == NULL || name_of(descriptor, (struct sockaddr*)&name, &size) != 0) return 0;
  const long port = ntohs(name.sin6_port);
  return port >= strtol(range, &last, 10) && port <= strtol(last + 1, NULL, 10);
}

/* Returns whether there was any. */
static int reset_connections(void) {
  const struct sockaddr nowhere = {AF_UNSPEC, {0}};
  int has_reset = 0;
  for (int descriptor = 0; descriptor < kMostDescriptors; ++descriptor) {
    struct tcp_info facts = {0};
    socklen_t size = sizeof facts;
    if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &facts, &size) == 0 &&
        facts.tcpi_state == TCP_ESTABLISHED &&
        (is_keels(descriptor, getsockname) || is_keels(descriptor, getpeername)))
      has_reset |= connect(descriptor, &nowhere, sizeof nowhere) == 0;
  }
  return has_reset;
}

/* Returns whether it has reset a connection, which it does after so many tests, if that is not
 * negative. */
static int go_round(int kinds, int tests) {
  const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
  const long one = 1;
  long before = -1;
  int is_done = 0, has_reset = 0;
  MPI_Request requests[kKinds][2];
  for (int kind = 0; kind < kinds; ++kind) {
    for (int index = 0; index < kSizes[kind]; ++index) out[kind][index] = byte_of(rank, index);
    MPI_Irecv(in[kind], kSizes[kind], MPI_BYTE, previous, 0, MPI_COMM_WORLD, &requests[kind][0]);
    MPI_Isend(out[kind], kSizes[kind], MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[kind][1]);
  }
  for (int test = 0; test < tests && !is_done; ++test)
    MPI_Testall(2 * kinds, requests[0], &is_done, MPI_STATUSES_IGNORE);
  if (tests >= 0) has_reset = reset_connections();
  MPI_Fetch_and_op(&one, &before, MPI_LONG, next, 0, MPI_SUM, window);
  MPI_Win_flush(next, window);
  require(before == rounds, "an addition was lost or repeated");
  MPI_Waitall(2 * kinds, requests[0], MPI_STATUSES_IGNORE);
  for (int kind = 0; kind < kinds; ++kind)
    for (int index = 0; index < kSizes[kind]; ++index)
      require(in[kind][index] == byte_of(previous, index), "a byte is wrong");
  ++rounds;
  return has_reset;
}

static void go_through_resets(long wanted) {
  for (int resets = 0, all = 0; all < wanted;) {
    resets += go_round(kKinds, rounds % ranks == rank || rounds % 5 == 0 ? rounds * 7 % 40 : -1);
    MPI_Allreduce(&resets, &all, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  }
}

/* Each command is run again after every round, until it succeeds. */
static void go_through_commands(int kinds, char** commands, int count) {
  for (int each = 0, is_over = 0; each < count; each += is_over) {
    go_round(kinds, -1);
    is_over = rank == 0 && system(commands[each]) == 0;
    MPI_Bcast(&is_over, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  go_round(kinds, -1);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(argc > 2, "see the source for the usage");
  MPI_Win_allocate(sizeof *total, sizeof *total, MPI_INFO_NULL, MPI_COMM_WORLD, &total, &window);
  *total = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_lock_all(0, window);
  strcmp(argv[1], "resets") == 0
      ? go_through_resets(strtol(argv[2], NULL, 10))
      : go_through_commands(kKinds - (strcmp(argv[1], "large") != 0), argv + 2, argc - 2);
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  MPI_Finalize();
  return 0;
}

/* Puts and gets whose memory has new pages in each round, by ways that an MPI's own cache of
 * registrations does not see. */
#include <errno.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { kSize = 128 << 10, kRounds = 6, kDontNeedLocked = 24 };

static char* map_at(char* place) {
  return mmap(place, kSize, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
}

/* The kernel fills the highest gap first, so no other thread takes a place this far down. */
static char* map_apart(long gibibytes) {
  return map_at((char*)&errno - (uintptr_t)&errno % kSize - (gibibytes << 30));
}

static void replace(char* memory, int round) {
  const int failed = round % 2 == 0
                         ? syscall(SYS_munmap, memory, kSize) != 0 || map_at(memory) != memory
                         : syscall(SYS_madvise, memory, kSize, kDontNeedLocked) != 0;
  if (failed) MPI_Abort(MPI_COMM_WORLD, 2);
}

int main(int argc, char** argv) {
  int rank = 0;
  long wrong = 0;
  MPI_Win window = MPI_WIN_NULL;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  char* exposed = map_apart(64);
  char* memory = rank == 0 ? map_apart(65) : exposed;
  MPI_Win_create(exposed, kSize, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  for (int round = 1; round <= kRounds; ++round) {
    for (int source = 0; source < 2; ++source) {
      const char value = (char)(2 * round + source);
      /* The origin's memory in the first rounds, and then the window's too. */
      if (rank == 0 || round > kRounds / 2) replace(memory, round);
      memset(memory, rank == source ? value : 0, kSize);
      MPI_Win_fence(0, window);
      if (rank == 0 && source == 0) MPI_Put(memory, kSize, MPI_CHAR, 1, 0, kSize, MPI_CHAR, window);
      if (rank == 0 && source == 1) MPI_Get(memory, kSize, MPI_CHAR, 1, 0, kSize, MPI_CHAR, window);
      MPI_Win_fence(0, window);
      for (int i = 0; i < kSize; ++i) wrong += memory[i] != value;
    }
  }
  printf("rank %d: %ld wrong bytes\n", rank, wrong);
  MPI_Win_free(&window);
  MPI_Finalize();
  return wrong != 0;
}

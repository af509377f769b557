/* Under Open MPI's fault tolerance: the last rank is killed, and the others go on without it. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
/* It needs mpi.h first. */
#include <mpi-ext.h>

#ifdef MPIX_ERR_PROC_FAILED

enum { kCount = 1 << 18 };
static int out[kCount], in[kCount];

static int has_right_sums(MPI_Comm ranks) {
  int size = 0;
  MPI_Comm_size(ranks, &size);
  for (int index = 0; index < kCount; ++index) out[index] = index;
  int is_right = MPI_Allreduce(out, in, kCount, MPI_INT, MPI_SUM, ranks) == MPI_SUCCESS;
  for (int index = 0; index < kCount; ++index) is_right = is_right && in[index] == size * index;
  return is_right;
}

int main(int count, char** arguments) {
  int rank = 0;
  int size = 0;
  int kind = 0;
  MPI_Init(&count, &arguments);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  int is_right = has_right_sums(MPI_COMM_WORLD);
  MPIX_Comm_agree(MPI_COMM_WORLD, &is_right);
  /* SIGALRM ends it in the middle of the traffic. */
  if (rank == size - 1) ualarm(50000, 0);
  while (kind == MPI_SUCCESS)
    MPI_Error_class(MPI_Allreduce(out, in, kCount, MPI_INT, MPI_SUM, MPI_COMM_WORLD), &kind);
  if (kind != MPIX_ERR_PROC_FAILED && kind != MPIX_ERR_REVOKED)
    printf("rank %d: the failure has the class %d\n", rank, kind);
  MPIX_Comm_revoke(MPI_COMM_WORLD);

  MPI_Comm survivors;
  is_right = MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors) == MPI_SUCCESS && is_right;
  is_right = has_right_sums(survivors) && is_right;
  MPI_Comm_size(survivors, &size);
  printf("rank %d of %d survivors: %s\n", rank, size, is_right ? "right" : "WRONG");
  fflush(stdout);
  MPI_Finalize();
  return !is_right;
}

#endif

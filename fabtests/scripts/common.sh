# shellcheck shell=bash
# What the test scripts share. They run in the build directory.
set -uo pipefail

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$PWD
mpis=${XDG_CACHE_HOME:-$HOME/.cache}/keel/envs
work=$(mktemp -d)
passed=0 failed=0 skipped=0
export top build mpis work
trap 'rm -rf "$work"' EXIT

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
# The PSM libraries that Debian's libfabric loads would write crash reports to this directory.
export IPATH_NO_BACKTRACE=1 HFI_NO_BACKTRACE=1

# Leaves out what the cmocka tests that passed have written, which would bury one that did not.
without_passes() {
  awk '/^ *\[ RUN  / { printf "%s", held; held = "" }
    { held = held $0 "\n" }
    /^ *\[ +OK \]/ { held = "" }
    END { printf "%s", held }' "$1"
}

# check NAME COMMAND...: the command runs with `set -e`, and its output is shown if it fails.
check() {
  local name=$1 start=$SECONDS status
  shift
  [[ $name == *${KEEL_TEST_ONLY:-}* && ${KEEL_TEST_PART:-$part} == "$part" ]] || return 0
  (set -e; "$@") >"$work/output" 2>&1
  status=$?
  if ((status == 0)); then
    passed=$((passed + 1))
    echo "ok      $name ($((SECONDS - start)) s)"
  else
    failed=$((failed + 1))
    echo "FAILED  $name (status $status)"
    without_passes "$work/output" | tail -n 60 | cut -c 1-600 | sed 's/^/        /'
  fi
}

# scripts/all runs each script's parts at different times, by KEEL_TEST_PART.
part=main
# For a check that has no deadline, and so can take the time that others leave.
untimed() {
  part=untimed "$@"
}
# For a check that mostly waits, and so can run beside others.
waiting() {
  part=waiting "$@"
}

# skip NAME REASON: a failure in CI.
skip() {
  if [[ ${CI:-} ]]; then failed=$((failed + 1)); else skipped=$((skipped + 1)); fi
  echo "SKIPPED $1: $2"
}

# The last command of each script.
finish() {
  echo "$passed passed, $failed failed, $skipped skipped"
  ((failed == 0))
}

# has PATTERN FILE
has() {
  grep -qE -- "$1" "$2" && return
  echo "no line matches: $1"
  cat "$2"
  return 1
}

# total COUNTER FILE: the sum over all FI_KEEL_STATS lines.
total() {
  { grep -oE " $1=[0-9]+" "$2" || true; } | awk -F= '{ sum += $2 } END { printf "%.0f\n", sum }'
}

# with_stats COMMAND...: keeps its output, with keel's counters, in $work/stats.
with_stats() {
  FI_KEEL_STATS=1 timeout -k 5 "${KEEL_TEST_TIMEOUT:-120}" "$@" 2>&1 </dev/null | tee "$work/stats"
}

# copy_headers FROM TO: libfabric's alone, since others lie beside them.
copy_headers() {
  mkdir -p "$2/rdma"
  cp -R "$1"/rdma/{fabric.h,fi_*.h,providers} "$2/rdma"
}

# Being two users, and the namespaces of some systems, need root.
as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# on_rdma COMMAND...: runs it where there is an RDMA device, which is the VM if there is none here.
on_rdma() {
  if [[ ${KEEL_TEST_DISPOSABLE:-} || $("$build/keel-info") == *"(chosen)"* ]]; then
    "$@"
  else
    in_vm "$@"
  fi
}

in_vm() {
  # The guest's /tmp is its own, but it gets the current directory wherever that is. So start
  # from the source tree if the build is inside it, as it may well be under /tmp.
  local start=$build
  [[ $build != "$top"/* ]] || start=$top
  KEEL_TEST_DISPOSABLE=1 KEEL_TEST_IFACES="rxe0 rxe1" KEEL_TEST_TIMEOUT=300 \
    env -C "$start" "$top/fabtests/rdma-vm" --timeout 1200 -- env -C "$build" "$@"
}

# as_on DEVICE: the verbs tests on an imitated device. Only mlx5 gets those that have little to do
# with the device, and two that set their own.
as_on() {
  local tests=()
  [[ $1 == mlx5 || ${KEEL_TEST_ALL:-} ]] || tests=(verbs.cpp one_sided.cpp new_pages.cpp -a_256_mib)
  [[ $1 == mlx5 ]] || tests+=(-below_the_minimum -an_idle_connection)
  KEEL_TEST_NIC=$1 ./keel-fabtests verbs "${tests[@]}"
}

# mpi_bin NAME: where that MPI's programs are.
mpi_bin() {
  if [[ $1 == debian ]]; then echo /usr/bin; else echo "$mpis/$1/bin"; fi
}

mpi_launcher() {
  if [[ $1 == debian ]]; then echo /usr/bin/mpirun.openmpi; else echo "$mpis/$1/bin/mpiexec"; fi
}

is_open_mpi() {
  [[ $1 == debian || $1 == ompi ]]
}

# activate NAME: what that MPI's own activation script sets.
activate() {
  [[ $1 != impi || ${I_MPI_ROOT:-} ]] || export I_MPI_ROOT=$mpis/impi FI_PROVIDER_PATH=$mpis/impi/lib
}

# Left to itself, Debian's Open MPI has no windows between hosts, and crashes in a swap within one.
mend_own_windows() {
  export OMPI_MCA_osc=^ucx OMPI_MCA_osc_rdma_priority=90
}

# build_mpi_program NAME PROGRAM: compiles PROGRAM.c with that MPI, as PROGRAM-NAME.
build_mpi_program() {
  local compiler more=()
  compiler=$(mpi_bin "$1")/mpicc
  [[ $1 != debian ]] || compiler+=.openmpi
  # Intel MPI's runtime has no header, but it has MPICH's binary interface.
  [[ $1 != impi ]] || compiler=cc more=(-I"$mpis/mpich/include" -L"$mpis/impi/lib" -lmpi)
  OMPI_CC=cc MPICH_CC=cc MVP_CC=cc "$compiler" -O1 -Wall -Wextra -Werror -pthread \
    -Wl,-rpath,"$(mpi_bin "$1")/../lib" "$top/fabtests/mpi/$2.c" -o "$build/$2-$1" "${more[@]}"
}

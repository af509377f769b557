// keel-run: starts an MPI job whose traffic goes through keel. It becomes the launcher, so
// signals and the exit status need no forwarding.
#include <getopt.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "base/words.h"
#include "client/usage.h"
#include "run/plan.h"

namespace keel::run {
namespace {

constexpr const char* kUsage = R"(usage: keel-run [--all-traffic] LAUNCHER [ARGUMENT...]
       keel-run [--all-traffic] --print [LAUNCHER [ARGUMENT...]]
Runs an MPI launcher (mpiexec, mpirun, srun) with the settings that send its traffic through keel.
Settings that are already in the environment are kept. See keel-run(1).
  --all-traffic  also within a node, where MPICH, MVAPICH and Intel MPI keep it to themselves;
                 MPI_COMM_TYPE_SHARED may then leave every rank alone
  --print        print the settings, for eval, and run nothing
)";

void print(const Plan& plan) {
  for (const auto& [name, value] : plan.variables)
    std::printf("export %s=%s\n", name.c_str(), shell_quoted(value).c_str());
  if (plan.forwarded.empty()) return;
  std::printf("# The above has Open MPI pass variables to other nodes, as these options would:\n#");
  for (const std::string& name : plan.forwarded) std::printf(" -x %s", name.c_str());
  std::printf("\n");
}

int start(int count, char** arguments) {
  static const option kOptions[] = {{"all-traffic", no_argument, nullptr, 'a'},
                                    {"print", no_argument, nullptr, 'p'},
                                    {"help", no_argument, nullptr, 'h'},
                                    {"version", no_argument, nullptr, 'V'},
                                    {}};
  bool all_traffic = false;
  bool prints = false;
  for (int choice = 0; (choice = getopt_long(count, arguments, "+h", kOptions, nullptr)) != -1;) {
    if (choice == 'V') return client::show_version("keel-run");
    if (choice == 'h') return client::show_help(kUsage);
    if (choice == '?') return client::refuse_arguments(kUsage);
    (choice == 'a' ? all_traffic : prints) = true;
  }
  char** command = arguments + optind;
  if (optind == count && !prints) return client::refuse_arguments(kUsage);

  const Plan plan = plan_for(Job({command, arguments + count}), all_traffic, prints);
  for (const std::string& notice : plan.notices)
    std::fprintf(stderr, "keel-run: %s\n", notice.c_str());
  if (prints) {
    print(plan);
    return 0;
  }
  for (const auto& [name, value] : plan.variables) setenv(name.c_str(), value.c_str(), 1);
  execvp(command[0], command);
  const int failure = errno;
  std::fprintf(stderr, "keel-run: cannot run %s: %s\n", command[0], std::strerror(failure));
  return failure == ENOENT ? 127 : 126;
}

}  // namespace
}  // namespace keel::run

int main(int argc, char** argv) try {
  return keel::run::start(argc, argv);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "keel-run: %s\n", failure.what());
  return 125;
}

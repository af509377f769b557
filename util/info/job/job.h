// A job as two looks at its endpoints show it: its processes, and the routes between their hosts.
#pragma once

#include <set>

#include "info/job/endpoint.h"

namespace keel::info::job {

// A member's place in Job::members.
using Index = size_t;
constexpr Index kAnyMember = SIZE_MAX;

struct Operation {
  Status::Operation::Kind kind;
  Index peer;
  bool has_tag = false;
  uint64_t tag = 0;
  uint64_t ignore = 0;
  inspect::Mpi mpi = inspect::Mpi::unknown;

  std::optional<inspect::MpiTag> decoded() const {
    return has_tag ? inspect::MpiTag::decode(mpi, tag, ignore) : std::nullopt;
  }
};

// What has gone one way between two members, in all and lately.
struct Flow {
  uint64_t messages = 0;
  uint64_t bytes = 0;
  double bytes_per_second = 0;
};

// Those from `dead` on are also the order in which they are blamed for a wait.
enum class State : uint8_t {
  deadlocked,
  waiting,
  dead,
  gone,
  closed,
  stopped,
  cut_off,
  unreachable,
  unresponsive,
  barred,
  // It makes no libfabric call.
  away,
  // It is in a call, but keel sees no wait.
  unseen,
  transferring,
  running,
};
const char* name_of(State state);

// A process.
struct Member {
  // The share of the time between the looks, for one that has answered both.
  struct Shares {
    double waiting = 0;
    // Between two polls of the thread that waits, and in other threads.
    double working = 0;
    double computing_beside = 0;
    std::map<Index, double> waiting_for{};
  };

  bool has_answered() const { return silence == Silence::none; }

  // Its rank, if the job has ranks.
  int number = -1;
  // If nobody has heard from the member, `host` is its IP address and `pid` is 0.
  std::string host;
  pid_t pid = 0;
  Silence silence = Silence::none;
  std::string reason;
  // What the others say of it.
  std::set<inspect::Trouble> troubles;

  inspect::Traffic total;
  uint64_t rma_operations = 0;
  uint64_t peers_failed = 0;
  uint64_t outages_survived = 0;
  double seconds_away = 0;
  bool is_probing = false;

  std::optional<Shares> shares;
  bool has_moved = false;
  // RMA operations count as messages here.
  double messages_per_second = 0;
  double sent_per_second = 0;
  double received_per_second = 0;

  // The operation that it most likely waits for comes first.
  std::vector<Operation> awaited;
  std::vector<Operation> unexpected;
  std::map<Index, Flow> sent_to;

  // These two are set by the diagnosis.
  State state = State::running;
  bool is_late = false;
};

// Both directions of all links between two hosts that have one path and one pair of addresses.
struct Route {
  std::array<std::string, 2> hosts;
  std::array<std::string, 2> ips;
  fi_keel_path path = FI_KEEL_PATH_PENDING;
  Status::Route::State state = Status::Route::up;
  uint64_t bytes = 0;
  double bytes_per_second = 0;
  // As in Status::Route, in bytes a second and in seconds. 0 if it has not been measured.
  double speed = 0;
  double round_trip = 0;
  double least_round_trip = 0;
  uint64_t retransmissions = 0;
  uint64_t recoveries = 0;
  // Between the looks.
  uint64_t new_segments = 0;
  uint64_t new_retransmissions = 0;
  // Set by the diagnosis: how the route is slow, or empty.
  std::string slowness;
};

struct Job {
  Job(const Endpoints& endpoints, std::set<pid_t> other_pids);

  // Whether each member's number is its rank. Otherwise they are numbered by host and PID.
  bool has_ranks = false;
  inspect::Mpi mpi = inspect::Mpi::unknown;
  // In the order of their numbers.
  std::vector<Member> members;
  std::vector<Route> routes;
  size_t host_count = 0;
  // The launcher has started these, and no member knows of them.
  std::vector<int> missing_ranks;
  // The launcher has said how many there are, and all of them are members.
  bool is_complete = false;
  // Some member has more peers than it has listed.
  bool lacks_flows = false;
  // This user's other processes on this node.
  std::set<pid_t> outsiders;
};

}  // namespace keel::info::job

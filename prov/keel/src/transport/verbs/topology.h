// Where NICs and this process sit in the node, as sysfs says.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "transport/nic.h"

namespace keel::verbs {

// Fills in what the directory of an RDMA device, such as /sys/class/infiniband/mlx5_0, says of it.
void read_device(const std::string& directory, unsigned port, Nic& nic);

// How many ranks may share this node: as the launcher says, or else one for each core.
size_t most_local_ranks();

struct Placement {
  static Placement of_this_thread();
  // `nodes` is the directory of NUMA nodes. Without a `local_rank`, one is made up.
  static Placement of(const std::string& nodes, const std::vector<unsigned>& cpus,
                      std::optional<size_t> local_rank);

  // The less, the nearer. A NIC of unknown place is taken to be far.
  size_t distance_to(const Nic& nic) const;
  // Which of `count` equal things is this rank's.
  size_t share(size_t count) const;

  // For each NUMA node, the sum of its distances from our processors.
  std::map<unsigned, size_t> distances;
  // It tells the ranks of a node apart.
  size_t ordinal = 0;
  // The ranks on the node, as far as the launcher says.
  size_t ranks = 1;
};

}  // namespace keel::verbs

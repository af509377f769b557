// Whether keel offers itself to a program that has not asked for it.
#pragma once

#include <rdma/fabric.h>

namespace keel::ofi {

// Throws an Error with the reason if being picked could break the job.
void check_may_offer(const fi_fabric_attr& asked);

}  // namespace keel::ofi

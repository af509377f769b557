// Whether keel offers itself to a program that has not asked for it.
#pragma once

#include <rdma/fabric.h>

namespace keel::ofi {

// Throws an Error with the reason if being picked could break the job.
void check_may_offer(const fi_fabric_attr& asked);
// Whether fi_getinfo reports an open fabric and domain that the hints do not name.
bool may_name_open_objects();

}  // namespace keel::ofi

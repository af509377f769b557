// fi_info->nic.
#pragma once

#include <rdma/fabric.h>

#include "transport/nic.h"

namespace keel::ofi {

// fi_freeinfo closes it, and fi_dupinfo copies it. Throws std::bad_alloc.
fid_nic* make_nic(const Nic& facts);

}  // namespace keel::ofi

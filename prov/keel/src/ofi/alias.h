// fi_ep_alias: another handle of an endpoint, with default flags of its own.
#pragma once

#include "ofi/endpoint.h"

namespace keel::ofi {

// Answers FI_GETOPSFLAG, FI_SETOPSFLAG and FI_ALIAS for a handle that has these flags.
int control_flags(Endpoint& endpoint, OpFlags& flags, int command, void* argument);

}  // namespace keel::ofi

// Makes a worker's Status.
#pragma once

#include "core/worker.h"
#include "inspect/status.h"

namespace keel::inspect {

// It needs the worker's lock. It leaves out what is of the process, and not of the endpoint.
Status collect_status(core::Worker& worker, const Question& question);

}  // namespace keel::inspect

// What an endpoint holds and waits for. keel-info(1) describes the fields.
#pragma once

#include "base/whoami.h"
#include "core/worker.h"
#include "inspect/tags.h"

namespace keel::inspect {

// Both need the worker's lock.
PathReport path_of(const core::PeerEntry& peer, const Address& self);
// As JSON of a bounded size. It has no payload, CQ data, key, memory address or secret.
std::string snapshot_of(core::Worker& worker, const core::Resources& resources, const Whoami& who,
                        Mpi mpi);

}  // namespace keel::inspect

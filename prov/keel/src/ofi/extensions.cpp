// fi_ext_keel.h.
#include <rdma/fi_ext_keel.h>

#include <cstring>

#include "inspect/snapshot.h"
#include "memory/cache_trial.h"
#include "ofi/endpoint.h"

namespace keel::ofi {
namespace {

Domain& domain_of(fid_domain* handle) {
  return required(Domain::cast(reinterpret_cast<fid*>(handle)), "not a domain of keel's");
}

Endpoint& endpoint_of(fid_ep* handle) {
  return required(Endpoint::cast(reinterpret_cast<fid*>(handle)), "not an endpoint of keel's");
}

template <class Result>
Result& sized(Result* result) {
  require(result != nullptr && result->size >= sizeof *result, FI_EINVAL,
          "set the structure's size field");
  return *result;
}

int each_endpoint(void (*visit)(fid_domain*, fid_ep*, void*), void* argument) {
  return guarded([&] {
    require(visit != nullptr, FI_EINVAL, "visit is null");
    Domain::for_each_domain([&](Domain& domain) {
      for (Endpoint* endpoint : domain.endpoints()) visit(&domain, endpoint, argument);
    });
    return 0;
  });
}

int export_monitor(fid_mem_monitor** hooks) {
  return guarded([&] {
    required(hooks, "monitor is null") =
        &(new memory::Monitor(memory::Monitor::Client::foreign_cache))->hooks();
    return 0;
  });
}

int release_monitor(fid_mem_monitor* hooks) {
  return guarded([&] {
    delete &required(memory::Monitor::of(&required(hooks, "monitor is null")),
                     "not a monitor of keel's");
    return 0;
  });
}

// Here and below, callbacks run with no lock held, so that they may call into keel.
int each_counter(fid_domain* handle, void (*visit)(const char*, uint64_t, void*), void* argument) {
  return guarded([&] {
    require(visit != nullptr, FI_EINVAL, "visit is null");
    const Stats stats = domain_of(handle).stats();
    for (const StatField& field : kStatFields) visit(field.name, stats.*field.value, argument);
    return 0;
  });
}

int try_cache(fid_domain* handle, fi_keel_cache_trial* trial) {
  return guarded([&] {
    const core::Resources& resources = domain_of(handle).resources;
    memory::Cache* cache = resources.cache();
    require(sized(trial).entries != 0 && trial->entries <= kLargestQueueSize, FI_EINVAL,
            "entries must be from 1 to 1048576");
    const memory::CacheTrial outcome = memory::try_cache(
        cache != nullptr ? &cache->registrar() : nullptr, resources.settings, trial->entries);
    trial->works = outcome.works ? 1 : 0;
    trial->pinned = cache != nullptr ? 1 : 0;
    trial->hit_nanoseconds = outcome.hit_nanoseconds;
    give_text(outcome.status.c_str(), trial->status, sizeof trial->status);
    return 0;
  });
}

int describe_progress(fid_domain* handle, fi_keel_async_progress* progress) {
  return guarded([&] {
    const Domain& domain = domain_of(handle);
    sized(progress).works = domain.has_background_progress() ? 1 : 0;
    give_text(domain.progress_status().c_str(), progress->status, sizeof progress->status);
    return 0;
  });
}

int describe_peer(fid_ep* handle, fi_addr_t index, fi_keel_peer* description) {
  return guarded([&] {
    fi_keel_peer& answer = sized(description);
    const auto visiting = endpoint_of(handle).domain().visit();
    core::Worker& worker = endpoint_of(handle).worker();
    const std::lock_guard lock(worker.lock);
    core::PeerEntry& peer = worker.peers().at(index);
    if (!peer.is_unreachable) worker.connect(peer);
    const Error shortage = worker.take_lasting_shortage(peer);
    const PathReport report =
        shortage ? PathReport{FI_KEEL_PATH_FAILED, FI_KEEL_STAGING_RING, shortage.text()}
                 : inspect::path_of(peer, worker.address());
    answer.path = report.path;
    answer.staging = report.staging;
    give_text(report.reason.c_str(), answer.reason, sizeof answer.reason);
    return 0;
  });
}

std::vector<fi_keel_queue_entry> queued_on(Endpoint& endpoint) {
  const auto visiting = endpoint.domain().visit();
  core::Worker& worker = endpoint.worker();
  const std::lock_guard lock(worker.lock);
  const auto index_of = [&](const void* peer) {
    return peer != nullptr
               ? worker.peers().index_of(*static_cast<proto::Peer*>(const_cast<void*>(peer)))
               : FI_ADDR_UNSPEC;
  };
  std::vector<fi_keel_queue_entry> entries;
  for (const uint64_t kind : {FI_TAGGED, FI_MSG}) {
    proto::Rx::Queues& queues = worker.protocols().rx.queues(kind == FI_TAGGED);
    for (const match::Posted& posted : queues.posted.all()) {
      const auto& receive = static_cast<const proto::Request&>(posted);
      entries.push_back({0, kind, index_of(posted.pattern.source), posted.pattern.tag,
                         posted.pattern.ignore, receive.data.size(), receive.entry.op_context});
    }
    queues.unexpected.each([&](const match::Unexpected& message) {
      entries.push_back({1, kind, index_of(message.source), message.tag, 0,
                         static_cast<const proto::UnexpectedMessage&>(message).size, nullptr});
    });
  }
  return entries;
}

int each_queued(fid_ep* handle, void (*visit)(const fi_keel_queue_entry*, void*), void* argument) {
  return guarded([&] {
    require(visit != nullptr, FI_EINVAL, "visit is null");
    for (const fi_keel_queue_entry& entry : queued_on(endpoint_of(handle))) visit(&entry, argument);
    return 0;
  });
}

int copy_choice(fid_ep* handle, size_t length, fi_keel_copy_choice* choice) {
  return guarded([&] {
    const auto visiting = endpoint_of(handle).domain().visit();
    core::Worker& worker = endpoint_of(handle).worker();
    const std::lock_guard lock(worker.lock);
    for (const core::TransportSlot& slot : worker.transports())
      if (slot.transport && slot.transport->describe_copy(length, sized(choice))) return 0;
    return -FI_ENODATA;
  });
}

std::vector<association::RailReport> rails_of(Endpoint& endpoint, fi_addr_t index) {
  const auto visiting = endpoint.domain().visit();
  const std::lock_guard lock(endpoint.worker().lock);
  const association::Rails* rails = endpoint.worker().peers().at(index).rails();
  return rails != nullptr ? rails->describe() : std::vector<association::RailReport>();
}

int each_rail(fid_ep* handle, fi_addr_t index, void (*visit)(const fi_keel_rail*, void*),
              void* argument) {
  return guarded([&] {
    require(visit != nullptr, FI_EINVAL, "visit is null");
    for (const association::RailReport& each : rails_of(endpoint_of(handle), index)) {
      const fi_keel_rail rail{each.is_ordered ? 1 : 0, each.bytes, each.share,
                              each.bytes_per_second, each.route.c_str()};
      visit(&rail, argument);
    }
    return 0;
  });
}

fi_keel_ops_fabric fabric_extensions = {sizeof fabric_extensions, each_endpoint, export_monitor,
                                        release_monitor};
fi_keel_ops_domain domain_extensions = {sizeof domain_extensions, each_counter, try_cache,
                                        describe_progress};
fi_keel_ops_endpoint endpoint_extensions = {sizeof endpoint_extensions, describe_peer, each_queued,
                                            copy_choice, each_rail};

}  // namespace

void* Fabric::extension(const char* name) {
  return std::strcmp(name, FI_KEEL_FABRIC_OPS_1) == 0 ? &fabric_extensions : nullptr;
}

void* Domain::extension(const char* name) {
  return std::strcmp(name, FI_KEEL_DOMAIN_OPS_1) == 0 ? &domain_extensions : nullptr;
}

void* Endpoint::extension(const char* name) {
  return std::strcmp(name, FI_KEEL_ENDPOINT_OPS_1) == 0 ? &endpoint_extensions : nullptr;
}

}  // namespace keel::ofi

// fi_ext_keel.h.
#include <rdma/fi_ext_keel.h>

#include <cstring>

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
    Domain::visit_all([&](Domain& domain) {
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

// Here and below, visitors run without the lock, so that they may call back in.
int each_counter(fid_domain* handle, void (*visit)(const char*, uint64_t, void*), void* argument) {
  return guarded([&] {
    require(visit != nullptr, FI_EINVAL, "visit is null");
    Domain& domain = domain_of(handle);
    std::unique_lock lock(domain.lock);
    const Stats stats = domain.stats();
    lock.unlock();
    for (const StatField& field : kStatFields) visit(field.name, stats.*field.value, argument);
    return 0;
  });
}

int try_cache(fid_domain* handle, fi_keel_cache_trial* trial) {
  return guarded([&] {
    const proto::Resources& resources = domain_of(handle).resources;
    require(sized(trial).entries != 0 && trial->entries <= kLargestQueueSize, FI_EINVAL,
            "entries must be from 1 to 1048576");
    const memory::CacheTrial outcome =
        memory::try_cache(resources.device.get(), resources.settings, trial->entries);
    trial->works = outcome.works ? 1 : 0;
    trial->pinned = resources.device ? 1 : 0;
    trial->hit_nanoseconds = outcome.hit_nanoseconds;
    give_text(outcome.status.c_str(), trial->status, sizeof trial->status);
    return 0;
  });
}

std::pair<fi_keel_path, std::string> path_of(const proto::Peer& peer, const Address& self) {
  if (peer.failure) return {FI_KEEL_PATH_FAILED, peer.failure.text()};
  if (peer.address.id == self.id) return {FI_KEEL_PATH_SELF, "the endpoint itself"};
  if (!peer.channel.is_ready()) return {FI_KEEL_PATH_PENDING, "connecting"};
  if (!peer.channel.is_local()) return {FI_KEEL_PATH_VERBS, peer.channel.reason()};
  const shm::Link& link = peer.channel.local();
  return {!link.examined()  ? FI_KEEL_PATH_PENDING
          : link.can_read() ? FI_KEEL_PATH_SINGLE_COPY
                            : FI_KEEL_PATH_SHARED_MEMORY,
          link.reason()};
}

int describe_peer(fid_ep* handle, fi_addr_t index, fi_keel_peer* description) {
  return guarded([&] {
    Endpoint& endpoint = endpoint_of(handle);
    const std::lock_guard lock(endpoint.domain().lock);
    proto::Peer& peer = endpoint.protocols().peers.at(index);
    endpoint.engine().connect(peer);
    const auto [path, reason] = path_of(peer, endpoint.engine().address());
    sized(description).path = path;
    description->staging = peer.channel.is_local()
                               ? static_cast<fi_keel_staging>(peer.channel.local().staging())
                               : FI_KEEL_STAGING_RING;
    give_text(reason.c_str(), description->reason, sizeof description->reason);
    return 0;
  });
}

std::vector<fi_keel_queue_entry> queued_on(Endpoint& endpoint) {
  const std::lock_guard lock(endpoint.domain().lock);
  proto::Protocols& protocols = endpoint.protocols();
  const auto index_of = [&](const void* peer) {
    return peer != nullptr
               ? protocols.peers.index_of(*static_cast<proto::Peer*>(const_cast<void*>(peer)))
               : FI_ADDR_UNSPEC;
  };
  std::vector<fi_keel_queue_entry> entries;
  for (const uint64_t kind : {FI_TAGGED, FI_MSG}) {
    proto::Matcher& matcher = protocols.inbox.matcher(kind == FI_TAGGED);
    for (const proto::Wanted& wanted : matcher.wanted()) {
      const auto& receive = static_cast<const proto::Receive&>(wanted);
      entries.push_back({0, kind, index_of(wanted.pattern.source), wanted.pattern.tag,
                         wanted.pattern.ignore, receive.into.size(), receive.context});
    }
    for (const proto::Waiting& waiting : matcher.waiting())
      entries.push_back({1, kind, index_of(waiting.source), waiting.tag, 0,
                         static_cast<const proto::Arrival&>(waiting).size, nullptr});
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
  static_assert(FI_KEEL_COPY_METHODS == proto::kCopyMethods);
  return guarded([&] {
    Endpoint& endpoint = endpoint_of(handle);
    const std::lock_guard lock(endpoint.domain().lock);
    const proto::CopyPlanner& planner = endpoint.protocols().transfers.planner();
    const bool forced = endpoint.domain().resources.settings.single_copy == SingleCopy::on;
    sized(choice).method =
        forced ? FI_KEEL_COPY_SINGLE : static_cast<fi_keel_copy_method>(planner.best(length));
    for (size_t method = 0; method < proto::kCopyMethods; ++method)
      choice->nanoseconds[method] =
          planner.nanos_per_byte(length, static_cast<proto::CopyMethod>(method)) *
          static_cast<double>(length);
    return 0;
  });
}

fi_keel_ops_fabric fabric_extensions = {sizeof fabric_extensions, each_endpoint, export_monitor,
                                        release_monitor};
fi_keel_ops_domain domain_extensions = {sizeof domain_extensions, each_counter, try_cache};
fi_keel_ops_endpoint endpoint_extensions = {sizeof endpoint_extensions, describe_peer, each_queued,
                                            copy_choice};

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

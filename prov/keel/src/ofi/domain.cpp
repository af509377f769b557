#include "ofi/domain.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "base/per_process.h"
#include "base/whoami.h"
#include "core/exit.h"
#include "memory/cache.h"
#include "ofi/address_format.h"
#include "ofi/endpoint.h"
#include "ofi/memory_region.h"
#include "ofi/provider.h"

namespace keel::ofi {
namespace {

constexpr Nanos kRevokePatience = 2 * kSecond;

struct Registry {
  // Taken before any domain's mutex. It guards the lists of domains and of their endpoints.
  std::mutex mutex;
  std::vector<Domain*> domains;
};

const fi_domain_attr& attributes_in(const fi_info* info) {
  return required(required(info, "fi_domain: info is null").domain_attr,
                  "fi_domain: domain_attr is null");
}

bool progresses_itself(const fi_info* info) {
  return enum_value(attributes_in(info).data_progress) == FI_PROGRESS_AUTO;
}

bool needs_lock(const fi_info* info) {
  return enum_value(attributes_in(info).threading) != FI_THREAD_DOMAIN || progresses_itself(info);
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context) {
  return open_object<Endpoint>(endpoint, Domain::of(domain), info, context);
}

fi_ops_domain domain_table = {
    .size = sizeof(fi_ops_domain),
    .av_open =
        [](fid_domain* domain, fi_av_attr* attributes, fid_av** vector, void* context) {
          return open_object<AddressVector>(vector, Domain::of(domain), attributes, context);
        },
    .cq_open =
        [](fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void* context) {
          return open_object<CompletionQueue>(queue, Domain::of(domain), attributes, context);
        },
    .endpoint = open_endpoint,
    .scalable_ep = unsupported,
    .cntr_open =
        [](fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** counter, void* context) {
          return open_object<Counter>(counter, Domain::of(domain), attributes, context);
        },
    .poll_open = unsupported,
    .stx_ctx = unsupported,
    .srx_ctx = unsupported,
    .query_atomic = query_atomic,
    .query_collective = unsupported,
    .endpoint2 =
        [](fid_domain* domain, fi_info* info, fid_ep** endpoint, uint64_t flags, void* context) {
          return flags != 0 ? -FI_EBADFLAGS : open_endpoint(domain, info, endpoint, context);
        },
};

}  // namespace

Domain::Domain(Fabric& fabric, const fi_info* info, void* context)
    : Object(context),
      resources(needs_lock(info)),
      address_format(info->addr_format),
      mr_mode(mr_bits_of(attributes_in(info).mr_mode)),
      has_device_keys(gets_device_keys(*info)),
      auth_key(auth_key_of(info->domain_attr->auth_key, info->domain_attr->auth_key_size)),
      fabric_(fabric) {
  ops = &domain_table;
  mr = &registration_table;
  resources.settings = current_settings();
  // The DSCP is the top six bits of the traffic class.
  for (const uint32_t wanted :
       {info->domain_attr->tclass, info->tx_attr != nullptr ? info->tx_attr->tclass : 0})
    if (!resources.settings.traffic_class && (wanted & FI_TC_DSCP) != 0)
      resources.settings.traffic_class = static_cast<uint8_t>(fi_tc_dscp_get(wanted) << 2);
  resources.drivers = open_drivers({resources.settings, source_address(address_format, *info)});
  start_thread(progresses_itself(info));
  auto& registry = per_process<Registry>();
  const std::lock_guard guard(registry.mutex);
  registry.domains.push_back(this);
}

void Domain::start_thread(bool is_automatic) {
  if (!is_automatic && !resources.settings.async_progress) {
    progress_status_ = "FI_KEEL_ASYNC_PROGRESS is off";
    return;
  }
  try {
    // libfabric calls `at_exit` last, by when the stack of `main` is in other use, and static
    // objects have freed their buffers.
    [[maybe_unused]] static const int once = std::atexit(stop_threads);
    async_progress_.emplace(resources, is_automatic);
    progress_status_ = is_automatic ? "FI_PROGRESS_AUTO: a thread is woken by all traffic"
                                    : "a thread sleeps until a peer waits";
    if (!is_automatic && !LockBias::is_supported())
      progress_status_ += "; membarrier is denied, so each call takes a lock";
  } catch (const Error& error) {
    if (is_automatic) throw;
    progress_status_ = error.text();
    log::warn("peers will wait while this process computes: " + progress_status_);
  }
}

void Domain::stop_threads() noexcept {
  guarded([] {
    auto& registry = per_process<Registry>();
    if (const std::unique_lock guard = core::lock_at_exit(registry.mutex))
      for (Domain* domain : registry.domains)
        if (domain->async_progress_) domain->async_progress_->stop();
    return 0;
  });
}

Domain::~Domain() {
  auto& registry = per_process<Registry>();
  const std::lock_guard guard(registry.mutex);
  std::erase(registry.domains, this);
  async_progress_.reset();
  log::write_deferred();
  guarded([&] {
    print_stats(true);
    return 0;
  });
}

int Domain::mr_bits_of(int mode) {
  return mode == kBasicMrMode ? FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED : mode;
}

bool Domain::gets_device_keys(const fi_info& info) {
  constexpr int kNeeded = FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  return (mr_bits_of(attributes_in(&info).mr_mode) & kNeeded) == kNeeded &&
         (info.caps & (FI_RMA | FI_RMA_EVENT)) == FI_RMA;
}

bool Domain::suits(const fi_info& info) const {
  return (resources.threaded || !needs_lock(&info)) &&
         ((async_progress_ && async_progress_->is_automatic()) || !progresses_itself(&info)) &&
         info.addr_format == address_format;
}

memory::Cache& Domain::cache() {
  if (memory::Cache* found = resources.cache()) return *found;
  std::string reasons;
  for (const auto& driver : resources.drivers)
    if (reasons.empty()) reasons = driver->absence();
  throw Error(FI_ENODEV, "there is no cache to drive: " + reasons);
}

// A raw key is the key itself.
int Domain::control(int command, void* argument) {
  if (command != FI_MAP_RAW_MR) return command == FI_UNMAP_KEY ? 0 : -FI_ENOSYS;
  const auto& call =
      required(static_cast<struct fi_mr_map_raw*>(argument), "fi_mr_map_raw: no call");
  require(call.flags == 0, FI_EBADFLAGS, "fi_mr_map_raw: unsupported flags");
  require(call.key != nullptr && call.raw_key != nullptr && call.key_size == sizeof *call.key,
          FI_EINVAL, "fi_mr_map_raw: not a raw key of keel's");
  std::memcpy(call.key, call.raw_key, call.key_size);
  return 0;
}

int Domain::bind(struct fid* other, uint64_t flags) {
  const std::lock_guard guard(mutex);
  if (required(other, "fi_domain_bind: the fid is null").fclass == FI_CLASS_MEM_MONITOR) {
    cache().import_monitor(*reinterpret_cast<fid_mem_monitor*>(other));
    return 0;
  }
  require(flags == 0, FI_ENOSYS, "fi_domain_bind: registration is never asynchronous");
  event_queue_.emplace(
      required(EventQueue::cast(other), "fi_domain_bind: not an event queue of keel's"));
  return 0;
}

void Domain::add(Endpoint& endpoint) {
  const auto visiting = visit();
  const std::lock_guard outer(per_process<Registry>().mutex);
  const std::lock_guard inner(mutex);
  core::Worker& worker = endpoint.worker();
  endpoints_.reserve(endpoints_.size() + 1);
  workers_.reserve(workers_.size() + 1);
  try {
    for (core::WorkerSet* follower : followers_) follower->attach(worker);
  } catch (...) {
    for (core::WorkerSet* follower : followers_) follower->detach(worker);
    throw;
  }
  endpoints_.push_back(&endpoint);
  workers_.push_back(&worker);
}

void Domain::enable(core::Worker& worker) {
  if (async_progress_) async_progress_->attach(worker);
}

void Domain::disable(core::Worker& worker) noexcept {
  if (async_progress_) async_progress_->detach(worker);
}

void Domain::close(Endpoint& endpoint) noexcept {
  const auto visiting = visit();
  core::Worker& worker = endpoint.worker();
  {
    const std::lock_guard outer(per_process<Registry>().mutex);
    const std::lock_guard inner(mutex);
    std::erase(endpoints_, &endpoint);
    for (core::WorkerSet* follower : followers_) follower->detach(worker);
  }
  for (Backoff backoff;; backoff.pause()) {
    if (const std::lock_guard guard(worker.lock); worker.close_step()) break;
    drive_others(worker);
    drive_other_domains(worker);
  }
  const std::lock_guard guard(mutex);
  std::erase(workers_, &worker);
  closed_stats_ += without_gauges(worker.stats());
}

// One that is locked is being driven already.
void Domain::drive_others(const core::Worker& closing) noexcept {
  const std::lock_guard guard(mutex);
  for (core::Worker* worker : workers_) {
    if (worker == &closing) continue;
    const std::unique_lock worker_guard(worker->lock, std::try_to_lock);
    if (worker_guard && worker->is_open()) worker->progress();
  }
}

// Without a thread of its own, such a domain may be waiting for the very thread that closes.
void Domain::drive_other_domains(const core::Worker& closing) noexcept {
  visit_all([&](Domain& domain) {
    if (&domain == this || domain.has_background_progress()) return;
    const auto visiting = domain.visit();
    domain.drive_others(closing);
  });
}

void Domain::follow(core::WorkerSet& follower) {
  const auto visiting = visit();
  const std::lock_guard guard(mutex);
  if (std::ranges::find(followers_, &follower) == followers_.end()) followers_.push_back(&follower);
  for (Endpoint* endpoint : endpoints_) follower.attach(endpoint->worker());
}

// Under the mutex, so that none of its workers closes in between.
void Domain::stop_following(core::WorkerSet& follower) noexcept {
  const auto visiting = visit();
  const std::lock_guard guard(mutex);
  std::erase(followers_, &follower);
  follower.detach_all();
}

void Domain::revoke(const memory::Region& region) noexcept {
  const auto visiting = visit();
  const Nanos deadline = now() + kRevokePatience;
  for (Backoff backoff;; backoff.pause()) {
    const std::lock_guard guard(mutex);
    bool is_clear = true;
    for (core::Worker* worker : workers_) {
      const std::lock_guard worker_guard(worker->lock);
      if (worker->revoke(region, now() > deadline)) continue;
      is_clear = false;
      if (worker->is_open()) worker->progress();
    }
    if (is_clear) return;
  }
}

void Domain::unpin(const memory::Region& region, memory::Unpin what) noexcept {
  const Nanos deadline = now() + kRevokePatience;
  const auto is_unpinned = [&](const auto& driver) { return driver->unpin(region, what); };
  for (Backoff backoff; !std::ranges::all_of(resources.drivers, is_unpinned); backoff.pause()) {
    const auto visiting = visit();
    const std::lock_guard guard(mutex);
    for (core::Worker* worker : workers_) {
      const std::lock_guard worker_guard(worker->lock);
      if (now() > deadline) worker->end_links_that_hold(region.desc);
      if (worker->is_open()) worker->progress();
    }
  }
}

void Domain::visit_all(const std::function<void(Domain&)>& visit) {
  auto& registry = per_process<Registry>();
  const std::lock_guard guard(registry.mutex);
  for (Domain* domain : registry.domains) visit(*domain);
}

void Domain::at_exit() noexcept {
  guarded([] {
    auto& registry = per_process<Registry>();
    const std::unique_lock registry_guard = core::lock_at_exit(registry.mutex);
    if (!registry_guard) return 0;
    std::vector<std::unique_lock<std::mutex>> guards;
    std::vector<Domain*> domains;
    std::vector<core::Worker*> workers;
    for (Domain* domain : registry.domains) {
      if (domain->async_progress_) domain->async_progress_->stop();
      if (!guards.emplace_back(core::lock_at_exit(domain->mutex))) continue;
      // The threading model says nothing about which thread calls exit.
      domain->resources.bias.give_up_at_exit();
      domains.push_back(domain);
      workers.insert(workers.end(), domain->workers_.begin(), domain->workers_.end());
    }
    const bool is_undisturbed = core::flush_at_exit(workers);
    log::write_deferred();
    for (Domain* domain : domains) domain->print_stats(is_undisturbed);
    return 0;
  });
}

Stats Domain::stats() {
  const auto visiting = visit();
  const std::lock_guard guard(mutex);
  return sum_stats(true);
}

// Without locks, the workers' counters may be slightly behind, and the cache's are left out.
Stats Domain::sum_stats(bool may_lock) {
  Stats sum = closed_stats_;
  for (core::Worker* worker : workers_) {
    std::unique_lock guard(worker->lock, std::defer_lock);
    if (may_lock) guard.lock();
    sum += worker->stats();
  }
  if (memory::Cache* found = resources.cache(); found != nullptr && may_lock)
    sum += found->counters();
  for (const auto& driver : resources.drivers) sum += driver->counters();
  return sum;
}

void Domain::print_stats(bool may_lock) {
  if (!resources.settings.print_stats || std::exchange(printed_stats_, true)) return;
  const Stats stats = sum_stats(may_lock);
  std::string line = "keel:";
  for (const StatField& field : kStatFields)
    line += format(" %s=%" PRIu64, field.name, stats.*field.value);
  // In one write, so that the lines of different ranks do not mix.
  std::fputs((line + " " + Whoami().text().data() + "\n").c_str(), stderr);
}

}  // namespace keel::ofi

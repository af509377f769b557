#include "ofi/domain.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "association/outage_report.h"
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

// fi_endpoint is inline, so the return address is in the library that uses the endpoint.
int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context) {
  return open_object<Endpoint>(endpoint, Domain::of(domain), info, context,
                               inspect::mpi_at(__builtin_return_address(0)));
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
    // Stop the threads before libfabric calls `at_exit`. That comes last, when the stack of `main`
    // has been reused and static objects have freed their buffers.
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
  association::summarize_outages();
  guarded([&] {
    print_stats(true);
    return 0;
  });
}

int Domain::mr_bits_of(int mode) { return mode == kBasicMrMode ? kDeviceMrMode : mode; }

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
  endpoints_.reserve(endpoints_.size() + 1);
  workers.add(endpoint.worker());
  endpoints_.push_back(&endpoint);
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
    workers.withdraw(worker);
  }
  // A domain with no progress thread may depend on the thread that is closing, so drive it too.
  workers.close(worker, [this] {
    for_each_domain([this](Domain& other) {
      if (&other == this || other.has_background_progress()) return;
      const auto visiting_other = other.visit();
      other.workers.drive_open_ones();
    });
  });
}

void Domain::for_each_domain(const std::function<void(Domain&)>& visit) {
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
    std::vector<core::Worker*> open;
    for (Domain* domain : registry.domains) {
      if (domain->async_progress_) domain->async_progress_->stop();
      if (!guards.emplace_back(core::lock_at_exit(domain->mutex))) continue;
      // The threading model says nothing about which thread calls exit.
      domain->resources.bias.give_up_at_exit();
      domains.push_back(domain);
      open.insert(open.end(), domain->workers.all().begin(), domain->workers.all().end());
    }
    const bool is_undisturbed = core::flush_at_exit(open);
    log::write_deferred();
    association::summarize_outages();
    for (Domain* domain : domains) domain->print_stats(is_undisturbed);
    return 0;
  });
}

Stats Domain::stats() {
  const auto visiting = visit();
  const std::lock_guard guard(mutex);
  return workers.stats(true);
}

void Domain::print_stats(bool may_lock) {
  if (!resources.settings.print_stats || std::exchange(printed_stats_, true)) return;
  const Stats stats = workers.stats(may_lock);
  // Each line names its process, and is written in one call, so that ranks' lines cannot mix.
  const std::string signature = format(" %s\n", Whoami().text().data());
  std::vector<std::string> lines;
  for (const StatField& field : kStatFields) {
    const std::string counter = format(" %s=%" PRIu64, field.name, stats.*field.value);
    if (lines.empty() || (lines.back() + counter + signature).size() > log::kLongestLine)
      lines.emplace_back("keel:");
    lines.back() += counter;
  }
  for (const std::string& line : lines) std::fputs((line + signature).c_str(), stderr);
}

}  // namespace keel::ofi

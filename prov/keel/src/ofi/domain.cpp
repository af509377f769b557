#include "ofi/domain.h"

#include <cinttypes>
#include <cstdio>

#include "base/log.h"
#include "base/per_process.h"
#include "ofi/endpoint.h"
#include "ofi/memory_region.h"
#include "ofi/progress_thread.h"
#include "ofi/provider.h"

namespace keel::ofi {
namespace {

struct Registry {
  // Taken before any domain's lock. It guards the lists of domains and of their endpoints.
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
      lock(needs_lock(info)),
      address_format(info->addr_format),
      mr_mode(info->domain_attr->mr_mode == kBasicMrMode ? FI_MR_VIRT_ADDR | FI_MR_PROV_KEY
                                                         : info->domain_attr->mr_mode),
      auth_key(AuthKey::of(info->domain_attr->auth_key, info->domain_attr->auth_key_size)),
      fabric_(fabric) {
  ops = &domain_table;
  mr = &registration_table;
  resources.settings = current_settings();
  open_device(*info);
  if (progresses_itself(info)) progress_thread_ = std::make_unique<ProgressThread>(lock, engines_);
  auto& registry = per_process<Registry>();
  const std::lock_guard guard(registry.mutex);
  registry.domains.push_back(this);
}

Domain::~Domain() {
  progress_thread_.reset();
  auto& registry = per_process<Registry>();
  const std::lock_guard guard(registry.mutex);
  std::erase(registry.domains, this);
  print_stats();
}

bool Domain::suits(const fi_info& info) const {
  return (lock.enabled() || !needs_lock(&info)) &&
         (progress_thread_ || !progresses_itself(&info)) && info.addr_format == address_format;
}

void Domain::open_device(const fi_info& info) {
  const Settings& settings = resources.settings;
  resources.no_device = "FI_KEEL_TRANSPORTS excludes verbs";
  if (!settings.use_verbs) return;
  const Ip source = source_address(address_format, info).ip;
  try {
    const verbs::Port port = verbs::choose_port(verbs::find_ports(), settings.iface, source);
    resources.device = std::make_unique<verbs::Device>(port, settings, resources.stats);
    log::info("verbs port " + port.text());
  } catch (const Error& error) {
    resources.no_device = error.text();
    if (settings.use_shm && settings.iface.empty())
      return log::info(error.text() + "; only this node is reachable");
    tell_user(settings.use_shm ? error.text()
                               : "FI_KEEL_TRANSPORTS allows only verbs, and " + error.text());
    throw;
  }
}

int Domain::bind(struct fid* other, uint64_t flags) {
  const std::lock_guard guard(lock);
  if (required(other, "fi_domain_bind: the fid is null").fclass == FI_CLASS_MEM_MONITOR) {
    if (!resources.device)
      throw Error(FI_ENODEV, "there is no cache to drive: " + resources.no_device);
    resources.device->cache().import_monitor(*reinterpret_cast<fid_mem_monitor*>(other), lock);
    return 0;
  }
  require(flags == 0, FI_ENOSYS, "fi_domain_bind: registration is never asynchronous");
  event_queue_.emplace(
      required(EventQueue::cast(other), "fi_domain_bind: not an event queue of keel's"));
  return 0;
}

void Domain::add(Endpoint& endpoint) {
  const std::lock_guard outer(per_process<Registry>().mutex);
  const std::lock_guard inner(lock);
  if (progress_thread_) progress_thread_->add(endpoint.engine());
  endpoints_.push_back(&endpoint);
  engines_.push_back(&endpoint.engine());
  for (Waitable* follower : followers_) follower->attach(endpoint.engine());
}

void Domain::follow(Waitable& follower) {
  stop_following(follower);
  followers_.push_back(&follower);
  for (proto::Engine* engine : engines_) follower.attach(*engine);
}

void Domain::remove(Endpoint& endpoint) {
  const std::lock_guard outer(per_process<Registry>().mutex);
  const std::lock_guard inner(lock);
  std::erase(endpoints_, &endpoint);
}

void Domain::retire(proto::Engine& engine) {
  if (progress_thread_) progress_thread_->remove(engine);
  std::erase(engines_, &engine);
  for (Waitable* follower : followers_) follower->detach(engine);
}

void Domain::visit_all(const std::function<void(Domain&)>& visit) {
  auto& registry = per_process<Registry>();
  const std::lock_guard guard(registry.mutex);
  for (Domain* domain : registry.domains) visit(*domain);
}

// The process is exiting, perhaps from inside a call that holds a lock, so none is waited for.
void Domain::report_unclosed() {
  auto& registry = per_process<Registry>();
  const std::unique_lock guard(registry.mutex, std::try_to_lock);
  if (!guard) return;
  for (Domain* domain : registry.domains) domain->print_stats();
}

const Stats& Domain::stats() {
  if (resources.device) resources.device->cache().collect();
  return resources.stats;
}

void Domain::print_stats() {
  if (!resources.settings.print_stats || std::exchange(printed_stats_, true)) return;
  std::string line = "keel:";
  for (const StatField& field : kStatFields)
    line += format(" %s=%" PRIu64, field.name, resources.stats.*field.value);
  // In one write, so that the lines of different ranks do not mix.
  std::fputs((line + "\n").c_str(), stderr);
}

}  // namespace keel::ofi

#include "ofi/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>

#include "ofi/address_format.h"
#include "ofi/alias.h"

namespace keel::ofi {
namespace {

const fi_info& checked_info(const fi_info* info) {
  require(info != nullptr && info->ep_attr != nullptr && info->tx_attr != nullptr &&
              info->rx_attr != nullptr,
          FI_EINVAL, "fi_endpoint: info or one of its attributes is null");
  require(enum_value(info->ep_attr->type) == FI_EP_RDM, FI_ENOSYS,
          "fi_endpoint: the type must be FI_EP_RDM");
  require(info->ep_attr->tx_ctx_cnt <= 1 && info->ep_attr->rx_ctx_cnt <= 1, FI_ENOSYS,
          "fi_endpoint: shared contexts are not supported");
  require((info->tx_attr->op_flags & FI_COMMIT_COMPLETE) == 0, FI_EBADFLAGS,
          "fi_endpoint: FI_COMMIT_COMPLETE is not supported");
  return *info;
}

core::Worker::Place place_of(uint32_t format, const Address& source) {
  if (format != FI_FORMAT_UNSPEC)
    return {source.port, family_of(format), source.ip.is_unspecified() ? Ip() : source.ip};
  return source.has(Address::kNamed) && source.port != 0 ? core::Worker::Place{source.port}
                                                         : core::Worker::Place{};
}

core::Worker::Options options_for(const Domain& domain, const fi_info& info, void* context) {
  const AuthKey own_key = auth_key_of(info.ep_attr->auth_key, info.ep_attr->auth_key_size);
  const uint64_t served =
      with_implied_modifiers(info.caps != 0 ? info.caps : kCaps) & kRemoteAccess;
  const Settings& settings = domain.resources.settings;
  const bool has_rma = (info.caps & FI_RMA) != 0;
  using Check = memory::MappingCheck::Method;
  return {
      Address::of_new_endpoint(),
      own_key.present()           ? own_key
      : domain.auth_key.present() ? domain.auth_key
                                  : settings.auth_key,
      place_of(domain.address_format, source_address(domain.address_format, info)),
      {.queue_limit = info.tx_attr->size != 0 ? info.tx_attr->size : kDefaultQueueSize,
       .orders_rma = (info.tx_attr->msg_order & ~kFreeOrders) != 0,
       .orders_rma_after_messages = (info.tx_attr->msg_order & (FI_ORDER_RAS | FI_ORDER_WAS)) != 0,
       .nudges_peers = settings.async_progress,
       .mapping_check =
           settings.cache_monitor == "disabled" ? Check::probes : Check::probes_and_monitor,
       .served_access = served,
       // A program of an earlier version may take every entry's context for a request of its own.
       .lost_inject_context =
           info.fabric_attr != nullptr && info.fabric_attr->api_version >= FI_VERSION(2, 5)
               ? std::optional(context)
               : std::nullopt},
      {has_rma, has_rma && domain.has_device_keys && served == kRemoteAccess}};
}

ssize_t cancel(fid* handle, void* context) {
  return Endpoint::transfer(&Endpoint::of(handle), [&](Endpoint& endpoint) {
    // An operation that has ended already is no error.
    if (context != nullptr) endpoint.worker().cancel(context);
    return 0;
  });
}

// Null for an option that keel lacks.
size_t* option(fid* handle, int level, int name) {
  const bool known = level == FI_OPT_ENDPOINT && name == FI_OPT_MIN_MULTI_RECV;
  return known ? &Endpoint::of(handle).protocols().rx.min_multi_recv : nullptr;
}

int get_option(fid* handle, int level, int name, void* value, size_t* size) {
  const size_t* field = option(handle, level, name);
  if (field == nullptr) return -FI_ENOPROTOOPT;
  if (value == nullptr || size == nullptr) return -FI_EINVAL;
  if (std::exchange(*size, sizeof *field) < sizeof *field) return -FI_ETOOSMALL;
  const auto visiting = Endpoint::of(handle).domain().visit();
  const std::lock_guard lock(Endpoint::of(handle).worker().lock);
  std::memcpy(value, field, sizeof *field);
  return 0;
}

int set_option(fid* handle, int level, int name, const void* value, size_t size) {
  size_t* field = option(handle, level, name);
  if (field == nullptr) return -FI_ENOPROTOOPT;
  if (value == nullptr || size != sizeof *field) return -FI_EINVAL;
  const auto visiting = Endpoint::of(handle).domain().visit();
  const std::lock_guard lock(Endpoint::of(handle).worker().lock);
  std::memcpy(field, value, sizeof *field);
  return 0;
}

int get_name(fid* handle, void* bytes, size_t* size) {
  return guarded([&] {
    Endpoint& endpoint = Endpoint::of(handle);
    return encode_address(endpoint.domain().address_format, endpoint.worker().address(), bytes,
                          required(size, "fi_getname: addrlen is null"));
  });
}

int set_name(fid* handle, void* bytes, size_t size) {
  return guarded([&] {
    Endpoint& endpoint = Endpoint::of(handle);
    endpoint.set_name(decode_address(endpoint.domain().address_format, bytes, size));
    return 0;
  });
}

fi_ops_ep endpoint_table = {sizeof(fi_ops_ep), cancel,      get_option,  set_option,
                            unsupported,       unsupported, unsupported, unsupported};
fi_ops_cm connection_table = {sizeof(fi_ops_cm), set_name,    get_name,    unsupported,
                              unsupported,       unsupported, unsupported, unsupported,
                              unsupported,       unsupported};
fi_ops_collective collective_table = {sizeof(fi_ops_collective),
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported,
                                      unsupported};

}  // namespace

IoList buffer_of(const iovec* parts, size_t count) {
  require(count <= IoList::kCapacity, FI_EINVAL, "there are more iovs than iov_limit");
  require(parts != nullptr || count == 0, FI_EINVAL, "the iov is null");
  IoList list;
  for (size_t i = 0; i < count; ++i) {
    list.append(parts[i].iov_base, buffer_of(parts[i].iov_base, parts[i].iov_len).size());
    require(list.size() <= kLargestMessage, FI_EINVAL, "the iovs' length is absurd");
  }
  return list;
}

Endpoint::Endpoint(Domain& domain, const fi_info* info, void* context, inspect::Mpi mpi)
    : Object(context),
      directs_receives((checked_info(info).caps & FI_DIRECTED_RECV) != 0),
      domain_(domain),
      mpi_(mpi),
      options_(options_for(domain, *info, context)),
      worker_(domain.resources, options_) {
  ops = &endpoint_table;
  cm = &connection_table;
  msg = &message_table;
  tagged = &tagged_table;
  rma = &rma_table;
  atomic = &atomic_table;
  collective = &collective_table;
  op_flags.transmit.set_defaults(info->tx_attr->op_flags & kTransmitOpFlags);
  op_flags.receive.set_defaults(info->rx_attr->op_flags & kReceiveOpFlags);
  protocols().completions.reports_source = (info->caps & FI_SOURCE) != 0;
  domain.add(*this);
}

Endpoint::~Endpoint() {
  const auto visiting = domain_->visit();
  domain_->disable(worker_);
  for (const auto& queue : queues_) queue->workers().detach(worker_);
  for (const auto& counter : counters_) counter->workers().detach(worker_);
  if (vector_) {
    const std::lock_guard lock(domain_->mutex);
    std::erase((*vector_)->workers, &worker_);
  }
  domain_->close(*this);
}

void Endpoint::set_name(const Address& name) {
  const auto visiting = domain_->visit();
  const std::lock_guard lock(worker_.lock);
  if (name.id == worker_.address().id) return;
  require(name.id == 0 && name.node == this_node(), FI_EADDRNOTAVAIL,
          "fi_setname: the name is another endpoint's, or is not on this node");
  require(!enabled_ && worker_.peers().size() == 0, FI_EOPBADSTATE,
          "fi_setname: the endpoint is in use already");
  core::Worker::Options moved = options_;
  moved.place = place_of(domain_->address_format, name);
  try {
    worker_.open_transports(domain_->resources, moved);
    options_ = moved;
  } catch (...) {
    worker_.open_transports(domain_->resources, options_);
    throw;
  }
}

// Makes progress, so that sends which FI_MORE has held back do not wait for a next call that may
// now never come.
int Endpoint::call_failed() noexcept {
  const int failure = current_failure();
  if (enabled_) worker_.progress();
  return failure;
}

int Endpoint::bind(struct fid* other, uint64_t flags) {
  const auto visiting = domain_->visit();
  const std::lock_guard lock(domain_->mutex);
  // Sandia OpenSHMEM binds its counters after fi_enable. That is too late only for counting remote
  // access, which the device may be serving by then.
  require(!enabled_ || (Counter::cast(other) != nullptr && (flags & kRemoteAccess) == 0),
          FI_EOPBADSTATE, "fi_ep_bind: the endpoint is enabled already");
  const auto of_our_domain = [&](auto& object) -> auto& {
    require(&object.domain() == &*domain_, FI_EDOMAIN,
            "fi_ep_bind: the object is of another domain");
    return object;
  };
  if (CompletionQueue* queue = CompletionQueue::cast(other)) {
    bind_queue(of_our_domain(*queue), flags);
  } else if (Counter* counter = Counter::cast(other)) {
    bind_counter(of_our_domain(*counter), flags);
  } else if (AddressVector* vector = AddressVector::cast(other)) {
    require(!vector_, FI_EINVAL, "fi_ep_bind: the endpoint has an address vector already");
    of_our_domain(*vector).workers.push_back(&worker_);
    vector_.emplace(*vector);
    const std::lock_guard worker_lock(worker_.lock);
    worker_.peers().bind(vector->table);
  } else {
    event_queue_.emplace(required(EventQueue::cast(other),
                                  "fi_ep_bind: not a queue, counter or address vector of keel's"));
  }
  return 0;
}

void Endpoint::bind_queue(CompletionQueue& queue, uint64_t flags) {
  proto::Completions& completions = protocols().completions;
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  const bool receives = (flags & FI_RECV) != 0;
  require(
      (transmits || receives) && (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) == 0,
      FI_EBADFLAGS, "fi_ep_bind: a completion queue needs FI_TRANSMIT or FI_RECV");
  require(!(transmits && completions.transmit_queue != nullptr) &&
              !(receives && completions.receive_queue != nullptr),
          FI_EINVAL, "fi_ep_bind: that direction has a completion queue already");
  queues_.emplace_back(queue)->workers().attach(worker_);
  const std::lock_guard lock(worker_.lock);
  const uint64_t forced = (flags & FI_SELECTIVE_COMPLETION) != 0 ? 0 : FI_COMPLETION;
  if (transmits) {
    completions.transmit_queue = &queue.queue;
    op_flags.transmit.force(forced);
  }
  if (receives) {
    completions.receive_queue = &queue.queue;
    op_flags.receive.force(forced);
  }
}

void Endpoint::bind_counter(Counter& counter, uint64_t flags) {
  proto::Completions& completions = protocols().completions;
  require((flags & ~proto::Completions::kDirections) == 0, FI_EBADFLAGS,
          "fi_ep_bind: unsupported flags for a counter");
  for (uint64_t left = flags; left != 0; left &= left - 1)
    require(completions.counter_for(left) == nullptr, FI_EINVAL,
            "fi_ep_bind: that kind of operation has a counter already");
  counters_.emplace_back(counter)->workers().attach(worker_);
  const std::lock_guard lock(worker_.lock);
  for (uint64_t left = flags; left != 0; left &= left - 1)
    completions.counter_for(left) = &counter.counts;
  note_bindings();
}

void Endpoint::note_bindings() {
  proto::Completions& completions = protocols().completions;
  const auto counts = [&](uint64_t kind) { return completions.counter_for(kind) != nullptr; };
  can_report_[kTransmitSide] = enabled_ && (completions.transmit_queue != nullptr ||
                                            counts(FI_SEND) || counts(FI_READ) || counts(FI_WRITE));
  can_report_[kReceiveSide] = enabled_ && (completions.receive_queue != nullptr || counts(FI_RECV));
}

int Endpoint::control(int command, void* argument) {
  const auto visiting = domain_->visit();
  const std::lock_guard outer(domain_->mutex);
  if (command != FI_ENABLE) {
    const std::lock_guard inner(worker_.lock);
    return control_flags(*this, op_flags, command, argument);
  }
  require(vector_.has_value(), FI_ENOAV, "fi_enable: no address vector is bound");
  require(!queues_.empty() || !counters_.empty(), FI_ENOCQ,
          "fi_enable: no completion queue or counter is bound");
  domain_->enable(worker_);
  const std::lock_guard inner(worker_.lock);
  enabled_ = true;
  responder_.emplace(worker_, domain_->resources, mpi_);
  note_bindings();
  return 0;
}

void OpFlags::exchange(int command, uint64_t& flags) {
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  require(transmits != ((flags & FI_RECV) != 0), FI_EINVAL,
          "fi_control: give one of FI_TRANSMIT and FI_RECV");
  CallFlags& own = transmits ? transmit : receive;
  if (command == FI_GETOPSFLAG) {
    flags = own.defaults();
    return;
  }
  const uint64_t wanted = flags & ~(FI_TRANSMIT | FI_RECV);
  require((wanted & ~(transmits ? kTransmitOpFlags : kReceiveOpFlags)) == 0, FI_EBADFLAGS,
          "fi_control: unsupported op_flags");
  own.set_defaults(wanted);
}

}  // namespace keel::ofi

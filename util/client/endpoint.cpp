#include "client/endpoint.h"

#include <atomic>
#include <cstring>

namespace keel::client {
namespace {

constexpr auto kWaitTimeout = std::chrono::seconds(90);

}  // namespace

void check(ssize_t result, const char* call) {
  if (result >= 0) return;
  const auto code = static_cast<int>(-result);
  throw Failure(std::string(call) + ": " + fi_strerror(code), code);
}

void Patience::check_clock() {
  if (start_ == Clock::time_point()) start_ = Clock::now();
  if (Clock::now() - start_ > kWaitTimeout)
    throw Failure(std::string("gave up waiting for ") + awaited_, FI_ETIMEDOUT);
}

// The oldest that keel supports, so that one binary runs on any libfabric.
uint32_t api_version() { return FI_VERSION(1, 17); }

Owned<fi_info> make_hints(const Options& options) {
  Owned<fi_info> hints(fi_allocinfo());
  if (!hints) throw std::bad_alloc();
  hints->caps = options.caps;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->fabric_attr->prov_name = strdup(options.provider.c_str());
  if (options.adjust_hints) options.adjust_hints(*hints);
  return hints;
}

Owned<fid_fabric> open_fabric(const fi_info& info) {
  return opened<fid_fabric>("fi_fabric", [&](fid_fabric** object) {
    return fi_fabric(info.fabric_attr, object, nullptr);
  });
}

Endpoint::Endpoint(const Options& options) : domain_(std::make_shared<Domain>()) {
  const Owned<fi_info> hints = make_hints(options);
  domain_->info =
      opened<fi_info>(("fi_getinfo for " + options.provider).c_str(), [&](fi_info** info) {
        return fi_getinfo(api_version(), options.node, options.service, options.info_flags,
                          hints.get(), info);
      });
  domain_->fabric = open_fabric(info());
  domain_->domain = opened<fid_domain>("fi_domain", [&](fid_domain** object) {
    return fi_domain(fabric(), domain_->info.get(), object, nullptr);
  });
  open(options);
}

Endpoint::Endpoint(const Endpoint& sibling, const Options& options) : domain_(sibling.domain_) {
  open(options);
}

void Endpoint::open(const Options& options) {
  fi_av_attr vector_attributes{};
  vector_attributes.type = options.vector_type;
  vector_ = opened<fid_av>("fi_av_open", [&](fid_av** object) {
    return fi_av_open(domain(), &vector_attributes, object, nullptr);
  });
  fi_cq_attr queue_attributes{};
  queue_attributes.size = 4096;
  queue_attributes.format = options.format;
  queue_attributes.wait_obj = options.wait_object;
  queue_ = opened<fid_cq>("fi_cq_open", [&](fid_cq** object) {
    return fi_cq_open(domain(), &queue_attributes, object, nullptr);
  });
  endpoint_ = opened<fid_ep>("fi_endpoint", [&](fid_ep** object) {
    return fi_endpoint(domain(), domain_->info.get(), object, nullptr);
  });
  check(fi_ep_bind(get(), &vector_->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(get(), &queue_->fid, FI_TRANSMIT | FI_RECV | options.queue_flags), "fi_ep_bind");
  if (options.before_enable) options.before_enable(*this);
  check(fi_enable(get()), "fi_enable");
}

Name Endpoint::name() const {
  Name name{};
  size_t size = sizeof name.bytes;
  check(fi_getname(&endpoint_->fid, name.bytes, &size), "fi_getname");
  return name;
}

fi_addr_t Endpoint::insert(const Name& name) const {
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(vector(), name.bytes, 1, &index, 0, nullptr) != 1)
    throw Failure("fi_av_insert refused an address");
  return index;
}

Owned<fid_mr> Endpoint::open_region(void* data, size_t size, uint64_t access,
                                    Window& window) const {
  static std::atomic<uint64_t> next_key{1};
  auto region = opened<fid_mr>("fi_mr_reg", [&](fid_mr** object) {
    return fi_mr_reg(domain(), data, size, access, 0, next_key++, 0, object, nullptr);
  });
  const bool by_address = (info().domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  window = {by_address ? reinterpret_cast<uintptr_t>(data) : 0, fi_mr_key(region.get())};
  return region;
}

void Endpoint::read_error(ssize_t result) {
  if (result != -FI_EAVAIL) check(result, "fi_cq_read");
  fi_cq_err_entry entry{};
  // Another thread may have been first.
  if (fi_cq_readerr(queue(), &entry, 0) != 1) return;
  Request& request = request_for(entry.op_context);
  std::memcpy(&request.entry, &entry, sizeof request.entry);
  request.error = entry.err;
  request.overflow = entry.olen;
  char text[FI_KEEL_TEXT_MAX];
  request.error_text = fi_cq_strerror(queue(), entry.prov_errno, entry.err_data, text, sizeof text);
  request.done = true;
}

void Endpoint::send_now(fi_addr_t to, const void* data, size_t size, uint64_t tag) {
  Request request;
  send(to, data, size, tag, request);
  wait(request);
}

void Endpoint::receive_now(fi_addr_t from, void* data, size_t size, uint64_t tag) {
  Request request;
  receive(from, data, size, tag, request);
  wait(request);
}

const fi_keel_ops_fabric& Endpoint::fabric_extension() const {
  return open_extension<fi_keel_ops_fabric>(fabric()->fid, FI_KEEL_FABRIC_OPS_1);
}

const fi_keel_ops_domain& Endpoint::domain_extension() const {
  return open_extension<fi_keel_ops_domain>(domain()->fid, FI_KEEL_DOMAIN_OPS_1);
}

const fi_keel_ops_endpoint& Endpoint::extension() const {
  return open_extension<fi_keel_ops_endpoint>(get()->fid, FI_KEEL_ENDPOINT_OPS_1);
}

uint64_t Endpoint::counter(const std::string& name) const {
  struct Search {
    const std::string& name;
    uint64_t value;
    bool found;
  } search{name, 0, false};
  const auto visit = [](const char* each, uint64_t value, void* argument) {
    auto& wanted = *static_cast<Search*>(argument);
    if (wanted.name != each) return;
    wanted.value = value;
    wanted.found = true;
  };
  check(domain_extension().each_counter(domain(), visit, &search), "each_counter");
  if (!search.found) throw Failure("there is no counter " + name);
  return search.value;
}

std::vector<Endpoint::Rail> Endpoint::rails(fi_addr_t peer) const {
  std::vector<Rail> all;
  const auto add = [](const fi_keel_rail* rail, void* list) {
    static_cast<std::vector<Rail>*>(list)->push_back({rail->route, rail->bytes, rail->share});
  };
  check(extension().each_rail(get(), peer, add, &all), "each_rail");
  return all;
}

fi_keel_peer Endpoint::path(fi_addr_t peer) {
  fi_keel_peer description{sizeof description, FI_KEEL_PATH_PENDING, {}, {}};
  for (Patience patience("a path"); description.path == FI_KEEL_PATH_PENDING; patience.spend()) {
    poll();
    check(extension().peer(get(), peer, &description), "peer");
  }
  return description;
}

}  // namespace keel::client

// fi_getinfo: checks the hints and answers with what was asked for.
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/log.h"
#include "ofi/attributes.h"
#include "ofi/domain.h"
#include "ofi/nic.h"
#include "ofi/provider.h"
#include "ofi/selection.h"
#include "proto/wire.h"

namespace keel::ofi {
namespace {

constexpr size_t kManyObjects = 1 << 16;

void need(bool condition, const char* field, const char* limit) {
  if (!condition) throw Error(FI_ENODATA, format("hints: %s %s", field, limit));
}

void need_within(uint64_t asked, uint64_t offered, const char* field, fi_type type) {
  const uint64_t extra = asked & ~offered;
  if (extra == 0) return;
  char names[256];
  need(false, field,
       format("asks for what keel lacks: %s (0x%llx)",
              fi_tostr_r(names, sizeof names, &extra, type), static_cast<unsigned long long>(extra))
           .c_str());
}

void need_at_most(size_t asked, size_t offered, const char* field) {
  if (asked > offered)
    need(false, field, format("is %zu, and keel offers %zu", asked, offered).c_str());
}

void need_our_name(const char* name, const char* field) {
  need(name == nullptr || strcasecmp(name, kName) == 0, field, "is not \"keel\"");
}

template <class Attributes>
const Attributes& or_empty(const Attributes* attributes) {
  static constexpr Attributes kEmpty{};
  return attributes != nullptr ? *attributes : kEmpty;
}

// The core frees these with free().
template <class T>
T* copy_of(const T* data, size_t size) {
  void* copy = std::malloc(size);
  if (copy == nullptr) throw std::bad_alloc();
  return static_cast<T*>(std::memcpy(copy, data, size));
}

char* our_name() { return copy_of(kName, std::strlen(kName) + 1); }

void answer_key(const uint8_t* key, size_t size, uint8_t*& copy, size_t& copy_size,
                const char* field) {
  need_at_most(size, kLargestAuthKey, field);
  if (key == nullptr || size == 0) return;
  copy = copy_of(key, size);
  copy_size = size;
}

uint64_t answer_caps(const fi_info& hints) {
  const uint64_t transmit = or_empty(hints.tx_attr).caps;
  const uint64_t receive = or_empty(hints.rx_attr).caps;
  need_within(hints.caps, kCaps, "caps", FI_TYPE_CAPS);
  need_within(transmit, kCaps, "tx_attr->caps", FI_TYPE_CAPS);
  need_within(receive, kCaps, "rx_attr->caps", FI_TYPE_CAPS);
  if (hints.caps == 0) return kCaps;

  uint64_t caps = hints.caps | transmit | receive | kDomainCaps | FI_FENCE;
  if ((caps & (kPrimaryCaps | FI_DIRECTED_RECV)) == 0) caps |= kPrimaryCaps;
  if ((caps & (FI_MSG | FI_TAGGED)) != 0 && (caps & kMessageModifiers) == 0)
    caps |= kMessageModifiers;
  if ((caps & (FI_RMA | FI_ATOMIC)) != 0 && (caps & kRmaModifiers) == 0) caps |= kRmaModifiers;
  if ((caps & FI_MSG) != 0 && (caps & FI_RECV) != 0) caps |= FI_MULTI_RECV;
  return caps;
}

void answer_transmit(const fi_tx_attr& asked, fi_info& info) {
  need_within(asked.op_flags, kTransmitOpFlags, "tx_attr->op_flags", FI_TYPE_OP_FLAGS);
  need_within(asked.msg_order, kOrders, "tx_attr->msg_order", FI_TYPE_MSG_ORDER);
  need(asked.comp_order == 0, "tx_attr->comp_order", "must be 0: completions are unordered");
  need_at_most(asked.inject_size, proto::kInjectLimit, "tx_attr->inject_size");
  need_at_most(asked.size, kLargestQueueSize, "tx_attr->size");
  need_at_most(asked.iov_limit, IoList::kCapacity, "tx_attr->iov_limit");
  need_at_most(asked.rma_iov_limit, proto::kMostRanges, "tx_attr->rma_iov_limit");
  fi_tx_attr& given = *info.tx_attr;
  given.caps = info.caps & kTransmitCaps;
  given.op_flags =
      asked.op_flags | ((asked.op_flags & kCompletionLevels) == 0 ? FI_INJECT_COMPLETE : 0);
  given.msg_order = asked.msg_order | kFreeOrders;
  given.inject_size = proto::kInjectLimit;
  given.size = std::max(asked.size, kDefaultQueueSize);
  given.iov_limit = IoList::kCapacity;
  given.rma_iov_limit = proto::kMostRanges;
}

void answer_receive(const fi_rx_attr& asked, fi_info& info) {
  need_within(asked.op_flags, kReceiveOpFlags, "rx_attr->op_flags", FI_TYPE_OP_FLAGS);
  need_within(asked.msg_order, kOrders, "rx_attr->msg_order", FI_TYPE_MSG_ORDER);
  need(asked.comp_order == 0, "rx_attr->comp_order", "must be 0: completions are unordered");
  need_at_most(asked.size, kLargestQueueSize, "rx_attr->size");
  need_at_most(asked.iov_limit, IoList::kCapacity, "rx_attr->iov_limit");
  fi_rx_attr& given = *info.rx_attr;
  given.caps = info.caps & kReceiveCaps;
  given.op_flags = asked.op_flags;
  given.msg_order = info.tx_attr->msg_order |= asked.msg_order;
  given.size = std::max(asked.size, kDefaultQueueSize);
  given.iov_limit = IoList::kCapacity;
}

void answer_endpoint(const fi_ep_attr& asked, fi_ep_attr& given) {
  // The top bit marks a provider's own protocol; libfabric 2.x has no public name for it.
  constexpr uint32_t kProtocol = 1U << 31 | Address::kMagic;
  need(asked.protocol == FI_PROTO_UNSPEC || asked.protocol == kProtocol, "ep_attr->protocol",
       "is not keel's");
  need_at_most(asked.protocol_version, kProtocolVersion, "ep_attr->protocol_version");
  need_at_most(asked.max_msg_size, kLargestMessage, "ep_attr->max_msg_size");
  need_at_most(asked.max_order_raw_size, kLargestMessage, "ep_attr->max_order_raw_size");
  need_at_most(asked.max_order_war_size, kLargestMessage, "ep_attr->max_order_war_size");
  need_at_most(asked.max_order_waw_size, kLargestMessage, "ep_attr->max_order_waw_size");
  need(asked.tx_ctx_cnt <= 1, "ep_attr->tx_ctx_cnt",
       "must be 1: no scalable endpoints or shared contexts");
  need(asked.rx_ctx_cnt <= 1, "ep_attr->rx_ctx_cnt",
       "must be 1: no scalable endpoints or shared contexts");
  given.type = FI_EP_RDM;
  given.protocol = kProtocol;
  given.protocol_version = kProtocolVersion;
  given.max_msg_size = given.max_order_raw_size = given.max_order_war_size =
      given.max_order_waw_size = kLargestMessage;
  // Any ignore mask works, so any layout of fields does.
  given.mem_tag_format = asked.mem_tag_format != 0 ? asked.mem_tag_format : 0xaaaaaaaaaaaaaaaa;
  given.tx_ctx_cnt = given.rx_ctx_cnt = 1;
  answer_key(asked.auth_key, asked.auth_key_size, given.auth_key, given.auth_key_size,
             "ep_attr->auth_key_size");
}

template <class Enum>
void echo(const Enum& asked, Enum& given, int fallback) {
  const int value = enum_value(asked) != 0 ? enum_value(asked) : fallback;
  std::memcpy(&given, &value, sizeof given);
}

// No mode bit is needed. Those that choose how regions are addressed, and the one that lets a
// device pin them, are taken if offered, except with FI_RMA_EVENT: programs that count events per
// region, upstream's fi_multi_mr among them, offer every bit and then use keys and offsets of their
// own.
int answer_mr_mode(int offered, uint64_t caps, uint32_t version) {
  if (offered == kBasicMrMode || offered == kScalableMrMode) return offered;
  if (version != 0 && version < FI_VERSION(1, 5)) return kScalableMrMode;
  return (caps & FI_RMA_EVENT) != 0
             ? 0
             : offered & (FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED);
}

void answer_domain(const fi_domain_attr& asked, fi_domain_attr& given) {
  need_our_name(asked.name, "domain_attr->name");
  need_within(asked.caps, kDomainCaps, "domain_attr->caps", FI_TYPE_CAPS);
  need(enum_value(asked.av_type) <= FI_AV_TABLE, "domain_attr->av_type", "is unknown");
  need_at_most(asked.mr_key_size, sizeof(uint64_t), "domain_attr->mr_key_size");
  need_at_most(asked.cq_data_size, sizeof(uint64_t), "domain_attr->cq_data_size");
  need_at_most(asked.mr_iov_limit, 1, "domain_attr->mr_iov_limit");
  need_at_most(asked.max_ep_tx_ctx, 1, "domain_attr->max_ep_tx_ctx");
  need_at_most(asked.max_ep_rx_ctx, 1, "domain_attr->max_ep_rx_ctx");
  need_at_most(asked.max_ep_stx_ctx, 0, "domain_attr->max_ep_stx_ctx");
  need_at_most(asked.max_ep_srx_ctx, 0, "domain_attr->max_ep_srx_ctx");

  given.name = our_name();
  echo(asked.threading, given.threading, FI_THREAD_SAFE);
  echo(asked.control_progress, given.control_progress, FI_PROGRESS_AUTO);
  echo(asked.data_progress, given.data_progress, FI_PROGRESS_MANUAL);
  echo(asked.av_type, given.av_type, FI_AV_UNSPEC);
  given.resource_mgmt = FI_RM_ENABLED;
  given.mr_key_size = given.cq_data_size = sizeof(uint64_t);
  given.cq_cnt = given.cntr_cnt = given.ep_cnt = given.tx_ctx_cnt = given.rx_ctx_cnt =
      given.mr_cnt = kManyObjects;
  given.max_ep_tx_ctx = given.max_ep_rx_ctx = given.mr_iov_limit = 1;
  given.caps = kDomainCaps;
  given.max_err_data = kLargestErrorText;
  answer_key(asked.auth_key, asked.auth_key_size, given.auth_key, given.auth_key_size,
             "domain_attr->auth_key_size");
}

void set_address(uint32_t format, const Address& address, void*& field, size_t& size) {
  std::byte bytes[sizeof(Address)];
  size_t length = sizeof bytes;
  encode_address(format, address, bytes, length);
  field = copy_of(bytes, length);
  size = length;
}

// Returns the source address.
Address answer_addresses(const char* node, const char* service, uint64_t flags,
                         const fi_info& hints, fi_info& info) {
  need(hints.addr_format == FI_FORMAT_UNSPEC || hints.addr_format == FI_SOCKADDR ||
           hints.addr_format == FI_SOCKADDR_IN,
       "addr_format", "must be unspecified, FI_SOCKADDR or FI_SOCKADDR_IN");
  const uint32_t format = info.addr_format =
      hints.addr_format == FI_FORMAT_UNSPEC ? FI_FORMAT_UNSPEC : FI_SOCKADDR_IN;
  const auto hinted = [&](const void* bytes, size_t size,
                          const char* field) -> std::optional<Address> {
    if (bytes == nullptr) return std::nullopt;
    need(size >= address_size(format), field, "is too short for the address format");
    return decode_address(format, bytes);
  };
  std::optional<Address> source = hinted(hints.src_addr, hints.src_addrlen, "src_addrlen");
  std::optional<Address> destination = hinted(hints.dest_addr, hints.dest_addrlen, "dest_addrlen");
  if (node != nullptr || service != nullptr)
    ((flags & FI_SOURCE) != 0 ? source : destination) =
        resolve_address(node, service, (flags & FI_NUMERICHOST) != 0);
  if (!source) source = Address::of_service({}, 0);
  need(source->node == this_node(), "the source address", "is not on this node");
  set_address(format, *source, info.src_addr, info.src_addrlen);
  if (destination) set_address(format, *destination, info.dest_addr, info.dest_addrlen);
  return *source;
}

// Open MPI 5 shares a domain that is returned to it, so the answer must describe that domain.
void answer_open_domain(const fi_domain_attr& asked, fi_info& info) {
  const Domain* open = Domain::cast(reinterpret_cast<fid*>(asked.domain));
  if (open == nullptr || (open->mr_mode & ~asked.mr_mode) != 0 || !open->suits(info)) return;
  // Its messages' domain comes first, and would cost its RMA the device's keys.
  if (open->resources.cache() != nullptr && !open->has_device_keys &&
      Domain::gets_device_keys(info))
    return;
  info.domain_attr->domain = asked.domain;
  info.domain_attr->mr_mode = open->mr_mode;
}

}  // namespace

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
             const fi_info* hints, fi_info** info) {
  const fi_info& asked = or_empty(hints);
  return guarded([&] {
    try {
      // Utility providers ask for other types, and would be listed ahead of us if we answered.
      const int type = enum_value(or_empty(asked.ep_attr).type);
      need(type == FI_EP_UNSPEC || type == FI_EP_RDM, "ep_attr->type", "must be FI_EP_RDM");
      need_our_name(or_empty(asked.fabric_attr).name, "fabric_attr->name");
      check_may_offer(or_empty(asked.fabric_attr));
      const Settings settings = current_settings();

      // Only the core knows how large its structures are.
      std::unique_ptr<fi_info, void (*)(fi_info*)> given(fi_allocinfo(), fi_freeinfo);
      if (!given) return -FI_ENOMEM;
      given->caps = answer_caps(asked);
      answer_transmit(or_empty(asked.tx_attr), *given);
      answer_receive(or_empty(asked.rx_attr), *given);
      answer_endpoint(or_empty(asked.ep_attr), *given->ep_attr);
      answer_domain(or_empty(asked.domain_attr), *given->domain_attr);
      given->domain_attr->mr_mode =
          answer_mr_mode(or_empty(asked.domain_attr).mr_mode, asked.caps, version);
      const Address source = answer_addresses(node, service, flags, asked, *given);
      if (const std::optional<Nic> nic = find_nic({settings, source})) given->nic = make_nic(*nic);
      answer_open_domain(or_empty(asked.domain_attr), *given);
      given->fabric_attr->fabric =
          Fabric::cast(reinterpret_cast<fid*>(or_empty(asked.fabric_attr).fabric));
      given->fabric_attr->name = our_name();
      given->fabric_attr->prov_version = FI_VERSION(KEEL_VERSION_MAJOR, KEEL_VERSION_MINOR);
      *info = given.release();
      return 0;
    } catch (const Error& error) {
      // MPIs try several hints in turn, so a miss is no cause for a warning.
      log::info(error.text());
      return -FI_ENODATA;
    }
  });
}

}  // namespace keel::ofi

// fi_getinfo: checks the hints and answers with what was asked for.
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/log.h"
#include "ofi/address_format.h"
#include "ofi/attributes.h"
#include "ofi/domain.h"
#include "ofi/nic.h"
#include "ofi/provider.h"
#include "ofi/selection.h"
#include "proto/wire.h"

namespace keel::ofi {
namespace {

constexpr size_t kManyObjects = 1 << 16;
constexpr size_t kMostObjects = INT_MAX;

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

// libfabric frees the copy with free().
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
  copy_size = size;
  if (key != nullptr && size != 0) copy = copy_of(key, size);
}

uint64_t answer_caps(const fi_info& hints) {
  const uint64_t transmit = or_empty(hints.tx_attr).caps;
  const uint64_t receive = or_empty(hints.rx_attr).caps;
  need_within(hints.caps, kCaps, "caps", FI_TYPE_CAPS);
  need_within(transmit, kCaps, "tx_attr->caps", FI_TYPE_CAPS);
  need_within(receive, kCaps, "rx_attr->caps", FI_TYPE_CAPS);
  if (hints.caps == 0) return kCaps;

  // A modifier among one direction's caps says nothing about the other direction.
  uint64_t caps = hints.caps | ((transmit | receive) & kPrimaryCaps) | kDomainCaps | FI_FENCE;
  if ((caps & (kPrimaryCaps | FI_DIRECTED_RECV)) == 0) caps |= kPrimaryCaps;
  caps = with_implied_modifiers(caps) | transmit | receive;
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
  given.tclass = asked.tclass;
}

void answer_receive(const fi_rx_attr& asked, fi_info& info) {
  need_within(asked.op_flags, kReceiveOpFlags, "rx_attr->op_flags", FI_TYPE_OP_FLAGS);
  need_within(asked.msg_order, kOrders, "rx_attr->msg_order", FI_TYPE_MSG_ORDER);
  need(asked.comp_order == 0, "rx_attr->comp_order", "must be 0: completions are unordered");
  need_at_most(asked.size, kLargestQueueSize, "rx_attr->size");
  need_at_most(asked.iov_limit, IoList::kCapacity, "rx_attr->iov_limit");
  need_at_most(asked.total_buffered_recv, proto::Windows().payload, "rx_attr->total_buffered_recv");
  fi_rx_attr& given = *info.rx_attr;
  given.total_buffered_recv = asked.total_buffered_recv;
  given.caps = info.caps & kReceiveCaps;
  given.op_flags = asked.op_flags;
  given.msg_order = info.tx_attr->msg_order |= asked.msg_order;
  given.size = std::max(asked.size, kDefaultQueueSize);
  given.iov_limit = IoList::kCapacity;
}

void answer_endpoint(const fi_ep_attr& asked, fi_ep_attr& given) {
  // The top bit marks a provider's own protocol; libfabric 2.x has no public name for it.
  constexpr uint32_t kProtocol = 1U << 31 | Address::kMagic;
  // Mercury can ask only for a positive int.
  need(asked.protocol == FI_PROTO_UNSPEC || (asked.protocol | 1U << 31) == kProtocol,
       "ep_attr->protocol", "is not keel's");
  need_at_most(asked.protocol_version, kProtocolVersion, "ep_attr->protocol_version");
  need_at_most(asked.max_msg_size, kLargestMessage, "ep_attr->max_msg_size");
  need(asked.tx_ctx_cnt <= 1, "ep_attr->tx_ctx_cnt",
       "must be 1: no scalable endpoints or shared contexts");
  need(asked.rx_ctx_cnt <= 1, "ep_attr->rx_ctx_cnt",
       "must be 1: no scalable endpoints or shared contexts");
  given.type = FI_EP_RDM;
  given.protocol = asked.protocol != FI_PROTO_UNSPEC ? asked.protocol : kProtocol;
  given.protocol_version = kProtocolVersion;
  given.max_msg_size = kLargestMessage;
  // An order holds at any size, which a hint may spell as -1.
  given.max_order_raw_size = std::max(asked.max_order_raw_size, kLargestMessage);
  given.max_order_war_size = std::max(asked.max_order_war_size, kLargestMessage);
  given.max_order_waw_size = std::max(asked.max_order_waw_size, kLargestMessage);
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

// keel needs no mode bit. It takes those of kDeviceMrMode that are offered, which choose how
// regions are addressed and let a device pin them. With FI_RMA_EVENT it takes none: programs that
// count events per region, upstream's fi_multi_mr among them, offer every bit and then use keys and
// offsets of their own.
int answer_mr_mode(int offered, uint64_t caps) {
  if (offered == kBasicMrMode || offered == kScalableMrMode) return offered;
  return (caps & FI_RMA_EVENT) != 0 ? 0 : offered & kDeviceMrMode;
}

void answer_domain(const fi_domain_attr& asked, fi_domain_attr& given) {
  need_our_name(asked.name, "domain_attr->name");
  need_within(asked.caps, kDomainCaps, "domain_attr->caps", FI_TYPE_CAPS);
  need(enum_value(asked.av_type) <= FI_AV_TABLE, "domain_attr->av_type", "is unknown");
  need_at_most(asked.mr_key_size, sizeof(uint64_t), "domain_attr->mr_key_size");
  need_at_most(asked.cq_data_size, sizeof(uint64_t), "domain_attr->cq_data_size");
  need_at_most(asked.max_err_data, kLargestErrorText, "domain_attr->max_err_data");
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
  // Only memory and descriptors limit these.
  using Attributes = fi_domain_attr;
  for (const auto count : {&Attributes::cq_cnt, &Attributes::cntr_cnt, &Attributes::ep_cnt,
                           &Attributes::tx_ctx_cnt, &Attributes::rx_ctx_cnt, &Attributes::mr_cnt}) {
    need_at_most(asked.*count, kMostObjects, "a count of objects in domain_attr");
    given.*count = std::max(asked.*count, kManyObjects);
  }
  given.tclass = asked.tclass;
  given.max_ep_tx_ctx = given.max_ep_rx_ctx = given.mr_iov_limit = 1;
  given.caps = kDomainCaps;
  given.max_err_data = kLargestErrorText;
  answer_key(asked.auth_key, asked.auth_key_size, given.auth_key, given.auth_key_size,
             "domain_attr->auth_key_size");
}

// The fields that follow libfabric 1.17's. They are there if the caller's version has them,
// whichever headers keel was built with.
void answer_newer_domain(const fi_domain_attr* asked, fi_domain_attr& given, uint32_t version) {
  struct Newer {
    size_t max_ep_auth_key;
    uint32_t max_group_id;
    uint64_t max_cntr_value;
    uint64_t max_err_cntr_value;
  } fields{};
  constexpr size_t kOffset = offsetof(fi_domain_attr, tclass) + sizeof(size_t);
  const size_t size = version >= FI_VERSION(2, 5)    ? sizeof fields
                      : version >= FI_VERSION(2, 0)  ? offsetof(Newer, max_cntr_value)
                      : version >= FI_VERSION(1, 20) ? offsetof(Newer, max_group_id)
                                                     : 0;
  if (asked != nullptr) std::memcpy(&fields, reinterpret_cast<const char*>(asked) + kOffset, size);
  need_at_most(fields.max_ep_auth_key, 1, "domain_attr->max_ep_auth_key");
  need_at_most(fields.max_group_id, 0, "domain_attr->max_group_id");
  fields = {1, 0, UINT64_MAX, UINT64_MAX};
  std::memcpy(reinterpret_cast<char*>(&given) + kOffset, &fields, size);
}

void set_address(uint32_t format, const Address& address, void*& field, size_t& size) {
  std::byte bytes[sizeof(Address)];
  size_t length = sizeof bytes;
  encode_address(format, address, bytes, length);
  field = copy_of(bytes, length);
  size = length;
}

// FI_SOCKADDR is of either family, so each address tells its own.
std::optional<Address> hinted_address(uint32_t format, const void* bytes, size_t size) {
  if (bytes == nullptr) return std::nullopt;
  if (format == FI_SOCKADDR && size >= sizeof(sockaddr_in6) &&
      static_cast<const sockaddr*>(bytes)->sa_family == AF_INET6)
    format = FI_SOCKADDR_IN6;
  return decode_address(format, bytes, size);
}

// Returns the source address.
Address answer_addresses(const char* node, const char* service, uint64_t flags,
                         const fi_info& hints, fi_info& info) {
  uint32_t format = hints.addr_format;
  need(format == FI_FORMAT_UNSPEC || format == FI_SOCKADDR || format == FI_SOCKADDR_IN ||
           format == FI_SOCKADDR_IN6,
       "addr_format", "must be unspecified, FI_SOCKADDR, FI_SOCKADDR_IN or FI_SOCKADDR_IN6");
  // A node or service replaces the src_addr or dest_addr hint, which is then not even read.
  const auto chosen = [&](bool is_source, const void* bytes, size_t size) {
    return (node != nullptr || service != nullptr) && is_source == ((flags & FI_SOURCE) != 0)
               ? resolve_address(format, node, service, (flags & FI_NUMERICHOST) != 0)
               : hinted_address(format, bytes, size);
  };
  const Address source =
      chosen(true, hints.src_addr, hints.src_addrlen).value_or(Address::of_service({}, 0));
  const std::optional<Address> destination = chosen(false, hints.dest_addr, hints.dest_addrlen);
  need(source.node == this_node(), "the source address", "is not on this node");
  const auto is_ipv6 = [](const Address& each) { return !each.ip.is_v4() && each.ip != Ip(); };
  if (format == FI_SOCKADDR)
    format =
        is_ipv6(source) || is_ipv6(destination.value_or(source)) ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
  set_address(info.addr_format = format, source, info.src_addr, info.src_addrlen);
  if (destination) set_address(format, *destination, info.dest_addr, info.dest_addrlen);
  return source;
}

// Open MPI 5 shares a domain that is returned to it, so the answer must describe that domain.
bool can_stand_for(const Domain& open, const fi_domain_attr& asked, const fi_info& info) {
  const fi_domain_attr& given = *info.domain_attr;
  const bool gets_keys = Domain::gets_device_keys(info);
  if (!open.suits(info)) return false;
  // Open MPI opens its domain for messages first. Sharing that one for RMA could cost the RMA the
  // device's keys.
  if (asked.domain != nullptr)
    return asked.domain == &open && (open.mr_mode & ~Domain::mr_bits_of(asked.mr_mode)) == 0 &&
           (open.resources.cache() == nullptr || open.has_device_keys || !gets_keys);
  return may_name_open_objects() && open.mr_mode == Domain::mr_bits_of(given.mr_mode) &&
         open.has_device_keys == gets_keys &&
         open.auth_key.matches(AuthKey::of(given.auth_key, given.auth_key_size));
}

// The hints' pointers are only compared: they may come from an earlier answer, and be stale.
void answer_open_objects(const fi_info& hints, fi_info& info) {
  const fi_domain_attr& asked = or_empty(hints.domain_attr);
  fi_domain_attr& given = *info.domain_attr;
  Domain::for_each_domain([&](Domain& open) {
    if (given.domain != nullptr || !can_stand_for(open, asked, info)) return;
    given.domain = &open;
    if (asked.domain != nullptr && asked.mr_mode != kBasicMrMode) given.mr_mode = open.mr_mode;
  });
  const fid_fabric* named = or_empty(hints.fabric_attr).fabric;
  if (named != nullptr || may_name_open_objects()) info.fabric_attr->fabric = Fabric::find(named);
}

}  // namespace

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
             const fi_info* hints, fi_info** info) {
  const fi_info& asked = or_empty(hints);
  return guarded([&] {
    try {
      // Earlier versions have shorter structures. MVAPICH passes 0 to mean any version.
      need(version == 0 || version >= FI_VERSION(1, 5), "the API version", "must be 1.5 or later");
      // Utility providers ask for other types, and would be listed ahead of us if we answered.
      const int type = enum_value(or_empty(asked.ep_attr).type);
      need(type == FI_EP_UNSPEC || type == FI_EP_RDM, "ep_attr->type", "must be FI_EP_RDM");
      need_our_name(or_empty(asked.fabric_attr).name, "fabric_attr->name");
      check_may_offer(or_empty(asked.fabric_attr));
      const Settings settings = current_settings();

      // Only libfabric knows how large its structures are.
      std::unique_ptr<fi_info, void (*)(fi_info*)> given(fi_allocinfo(), fi_freeinfo);
      if (!given) return -FI_ENOMEM;
      // MPICH first asks with no hints, and then for the capabilities and the MR mode of that
      // answer. So both must let a device serve RMA alone, and be the same on a node with no
      // device.
      given->caps = hints != nullptr ? answer_caps(asked) : kCaps & ~FI_RMA_EVENT;
      answer_transmit(or_empty(asked.tx_attr), *given);
      answer_receive(or_empty(asked.rx_attr), *given);
      answer_endpoint(or_empty(asked.ep_attr), *given->ep_attr);
      answer_domain(or_empty(asked.domain_attr), *given->domain_attr);
      answer_newer_domain(asked.domain_attr, *given->domain_attr, version);
      given->domain_attr->mr_mode =
          hints != nullptr ? answer_mr_mode(or_empty(asked.domain_attr).mr_mode, asked.caps)
                           : kDeviceMrMode;
      const Address source = answer_addresses(node, service, flags, asked, *given);
      if (const std::optional<Nic> nic = find_nic({settings, source})) given->nic = make_nic(*nic);
      answer_open_objects(asked, *given);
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

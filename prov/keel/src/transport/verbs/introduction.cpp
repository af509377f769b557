// Links on InfiniBand that need neither an IP address nor the subnet administrator. The two ends
// swap a QpInfo through another transport, and address each other by LID.
#include "base/hash.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr uint32_t kLargest24Bits = RmaPosition::kSequenceMask;
constexpr size_t kSubnetPrefixBytes = 8;

}  // namespace

keel::Link& Transport::introduce(const Address& peer) {
  const auto number = static_cast<uint8_t>(device_.port().number);
  const ibv_port_attr port = device_.query_port();
  const std::optional<Partition> partition = device_.find_partition();
  if (!partition) throw Error(FI_EHOSTUNREACH, "our InfiniBand port is in no partition");
  ibv_gid gid{};
  require_success(ibv_query_gid(device_.context(), number, 0, &gid), "query the port's GID");
  Link& link = new_link(peer);
  try {
    link.infos_ = std::make_unique<std::array<QpInfo, 2>>();
    link.open_queue_pair();
  } catch (...) {
    destroy(link);
    throw;
  }
  link.introduction = &link;
  QpInfo& own = link.infos_->front();
  own.hello = own_hello(&link, Refusal::none);
  std::ranges::copy(gid.raw, own.gid.begin());
  own.queue_pair = link.queue_pair_->qp_num;
  // Another fabric may have a queue pair with the same LID and number, but hardly with the same
  // sequence number too.
  own.first_sequence_number = random_id() & kLargest24Bits;
  own.lid = port.lid;
  own.mtu = port.active_mtu;
  own.reads =
      static_cast<uint8_t>(std::min<int>(device_.limits().max_qp_rd_atom, kMostReadsInFlight));
  own.needs_global_route = needs_global_route(port) ? 1 : 0;
  own.partition = partition->key;
  return link;
}

std::vector<std::byte> Link::own_info() {
  has_given_info_ = true;
  const std::span bytes = std::as_bytes(std::span(infos_->data(), 1));
  return {bytes.begin(), bytes.end()};
}

void Link::meet(std::span<const std::byte> bytes) {
  auto& [own, peer] = *infos_;
  const Hello hello = Hello::parse(bytes.data(), bytes.size());
  if (bytes.size() == sizeof peer)
    std::memcpy(static_cast<void*>(&peer), bytes.data(), sizeof peer);
  if (peer.mtu < IBV_MTU_256 || peer.mtu > IBV_MTU_4096 || hello.from != remote.id ||
      (peer.queue_pair | peer.first_sequence_number) > kLargest24Bits)
    throw Error(FI_EINVAL, "the peer's queue pair address is malformed");
  if (std::memcmp(own.gid.data(), peer.gid.data(), kSubnetPrefixBytes) != 0)
    throw Error(FI_EHOSTUNREACH, "the peer's InfiniBand port is in another subnet");
  // The end that speaks first names the partition.
  const uint16_t named = has_given_info_ ? own.partition : peer.partition;
  const std::optional<Partition> partition = transport_.device_.find_partition(named);
  if (!partition || ((partition->key | peer.partition) & Partition::kFullMember) == 0)
    throw Error::formatted(FI_EHOSTUNREACH,
                           "our InfiniBand port cannot reach the peer's in the partition 0x%04x",
                           named);
  own.partition = partition->key;
  partition_index_ = partition->index;
  transport_.take_hello(*this, hello);
}

void Link::fill_from_infos(ibv_qp_attr& wanted) const {
  const auto& [own, peer] = *infos_;
  wanted.port_num = wanted.ah_attr.port_num =
      static_cast<uint8_t>(transport_.device_.port().number);
  wanted.pkey_index = partition_index_;
  wanted.sq_psn = own.first_sequence_number;
  wanted.max_rd_atomic = peer.reads;
  wanted.retry_cnt = kTransportRetries;
  wanted.rnr_retry = Transport::kReceiverNotReadyRetries;
  wanted.path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, peer.mtu));
  wanted.dest_qp_num = peer.queue_pair;
  wanted.rq_psn = peer.first_sequence_number;
  wanted.max_dest_rd_atomic = own.reads;
  wanted.ah_attr.dlid = peer.lid;
  if (own.needs_global_route != 0 || peer.needs_global_route != 0) {
    wanted.ah_attr.is_global = 1;
    wanted.ah_attr.grh.hop_limit = 1;
    std::ranges::copy(peer.gid, wanted.ah_attr.grh.dgid.raw);
  }
}

}  // namespace keel::verbs

// Links on InfiniBand that need neither an IP address nor the subnet administrator. The two ends
// swap a QpInfo through another transport, and address each other by LID.
#include "base/hash.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr uint32_t kLargest24Bits = 0xffffff;
constexpr size_t kSubnetPrefixBytes = 8;

}  // namespace

keel::Link& Transport::introduce(const Address& peer) {
  const auto number = static_cast<uint8_t>(device_.port().number);
  ibv_port_attr port{};
  ibv_gid gid{};
  require_success(ibv_query_port(device_.context(), number, &port), "query the port");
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
  // Another fabric may have a queue pair with the same LID and number, but hardly with this too.
  own.first_sequence_number = random_id() & kLargest24Bits;
  own.lid = port.lid;
  own.mtu = port.active_mtu;
  own.reads =
      static_cast<uint8_t>(std::min<int>(device_.limits().max_qp_rd_atom, kMostReadsInFlight));
  own.needs_global_route = (port.flags & IBV_QPF_GRH_REQUIRED) != 0 || port.lid == 0 ? 1 : 0;
  return link;
}

std::vector<std::byte> Link::own_info() {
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
  transport_.greeted(*this, hello);
}

int Link::attributes_by_info(ibv_qp_attr& wanted) const {
  const auto& [own, peer] = *infos_;
  const auto port = static_cast<uint8_t>(transport_.device_.port().number);
  if (wanted.qp_state == IBV_QPS_INIT) {
    wanted.port_num = port;
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }
  if (wanted.qp_state == IBV_QPS_RTS) {
    wanted.sq_psn = own.first_sequence_number;
    wanted.max_rd_atomic = peer.reads;
    wanted.retry_cnt = Transport::kTransportRetries;
    wanted.rnr_retry = Transport::kReceiverNotReadyRetries;
    return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
           IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
  }
  wanted.path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, peer.mtu));
  wanted.dest_qp_num = peer.queue_pair;
  wanted.rq_psn = peer.first_sequence_number;
  wanted.max_dest_rd_atomic = own.reads;
  wanted.ah_attr.port_num = port;
  wanted.ah_attr.dlid = peer.lid;
  if (own.needs_global_route != 0 || peer.needs_global_route != 0) {
    wanted.ah_attr.is_global = 1;
    wanted.ah_attr.grh.hop_limit = 1;
    std::ranges::copy(peer.gid, wanted.ah_attr.grh.dgid.raw);
  }
  return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

}  // namespace keel::verbs

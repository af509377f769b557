// fi_rma(3).
#include "ofi/endpoint.h"

namespace keel::ofi {
namespace {

constexpr uint64_t kOwnRmaFlags = FI_RMA | FI_READ | FI_WRITE;

// `direction` is FI_READ or FI_WRITE.
ssize_t start(Endpoint& endpoint, const IoList& local, const fi_msg_rma& call, uint64_t flags,
              uint64_t direction) {
  const bool writes = direction == FI_WRITE;
  if (!writes) flags &= ~(FI_INJECT | FI_REMOTE_CQ_DATA);
  endpoint.require_reporting(kTransmitSide, flags);
  require_injectable(flags, local.size());
  require(call.rma_iov != nullptr && call.rma_iov_count != 0 &&
              call.rma_iov_count <= proto::kMostRanges,
          FI_EINVAL, "an RMA needs from 1 to rma_iov_limit remote ranges");
  size_t left = local.size();
  for (size_t i = 0; i < call.rma_iov_count; ++i) left -= std::min(left, call.rma_iov[i].len);
  require(left == 0, FI_EINVAL, "the remote ranges are shorter than the local buffer");

  proto::Request& request = endpoint.protocols().tx.prepare_rma(
      endpoint.worker().peers().at(call.addr), writes ? proto::Kind::write : proto::Kind::read,
      call.context, flags, FI_RMA | direction, call.data);
  request.desc = desc_of(call.desc, call.iov_count);
  proto::RmaArguments& rma = request.rma();
  (writes ? request.data : rma.result) = local;
  request.header.length = static_cast<uint32_t>(call.rma_iov_count);
  left = local.size();
  for (size_t i = 0; i < call.rma_iov_count; ++i) {
    rma.ranges[i] = {call.rma_iov[i].addr, std::min(left, call.rma_iov[i].len),
                     call.rma_iov[i].key};
    left -= rma.ranges[i].size;
  }
  return endpoint.worker().submit(request);
}

// `extra` has the direction, and FI_REMOTE_CQ_DATA if `data` is to be sent.
[[gnu::flatten]] ssize_t move_buffer(fid_ep* handle, const void* buffer, size_t size, void* desc,
                                     fi_addr_t peer, uint64_t address, uint64_t key, uint64_t data,
                                     void* context, uint64_t extra) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    const fi_rma_iov range{address, size, key};
    const uint64_t flags = implied_send_flags(endpoint, extra);
    return start(endpoint, buffer_of(buffer, size),
                 {nullptr, &desc, 1, peer, &range, 1, context, data}, flags,
                 extra & (FI_READ | FI_WRITE));
  });
}

template <uint64_t Direction>
ssize_t move_vector(fid_ep* handle, const iovec* parts, void** desc, size_t count, fi_addr_t peer,
                    uint64_t address, uint64_t key, void* context) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    const IoList local = buffer_of(parts, count);
    const fi_rma_iov range{address, local.size(), key};
    return start(endpoint, local, {parts, desc, count, peer, &range, 1, context, 0},
                 endpoint.op_flags.transmit.implied(), Direction);
  });
}

template <uint64_t Direction>
ssize_t move_message(fid_ep* handle, const fi_msg_rma* call, uint64_t flags) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    require(call != nullptr, FI_EINVAL, "msg is null");
    return start(endpoint, buffer_of(call->msg_iov, call->iov_count), *call,
                 endpoint.op_flags.transmit.given(flags & ~kOwnRmaFlags, kTransmitFlags),
                 Direction);
  });
}

}  // namespace

fi_ops_rma rma_table = {
    .size = sizeof(fi_ops_rma),
    .read =
        [](fid_ep* endpoint, void* buffer, size_t size, void* desc, fi_addr_t peer,
           uint64_t address, uint64_t key, void* context) {
          return move_buffer(endpoint, buffer, size, desc, peer, address, key, 0, context, FI_READ);
        },
    .readv = move_vector<FI_READ>,
    .readmsg = move_message<FI_READ>,
    .write =
        [](fid_ep* endpoint, const void* buffer, size_t size, void* desc, fi_addr_t peer,
           uint64_t address, uint64_t key, void* context) {
          return move_buffer(endpoint, buffer, size, desc, peer, address, key, 0, context,
                             FI_WRITE);
        },
    .writev = move_vector<FI_WRITE>,
    .writemsg = move_message<FI_WRITE>,
    .inject =
        [](fid_ep* endpoint, const void* buffer, size_t size, fi_addr_t peer, uint64_t address,
           uint64_t key) {
          return move_buffer(endpoint, buffer, size, nullptr, peer, address, key, 0,
                             endpoint->fid.context, FI_WRITE | FI_INJECT);
        },
    .writedata =
        [](fid_ep* endpoint, const void* buffer, size_t size, void* desc, uint64_t data,
           fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
          return move_buffer(endpoint, buffer, size, desc, peer, address, key, data, context,
                             FI_WRITE | FI_REMOTE_CQ_DATA);
        },
    .injectdata =
        [](fid_ep* endpoint, const void* buffer, size_t size, uint64_t data, fi_addr_t peer,
           uint64_t address, uint64_t key) {
          return move_buffer(endpoint, buffer, size, nullptr, peer, address, key, data,
                             endpoint->fid.context, FI_WRITE | FI_INJECT | FI_REMOTE_CQ_DATA);
        },
};

}  // namespace keel::ofi

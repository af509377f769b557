#include "transport/verbs/trial.h"

#include <arpa/inet.h>

#include <cstring>
#include <thread>

#include "base/hash.h"
#include "transport/verbs/queue_pairs.h"
#include "transport/verbs/slab.h"

namespace keel::verbs {
namespace {

// The device's own retries end every request before this.
constexpr Nanos kPatience = 3 * kSecond;
constexpr uint32_t kDepth = 4;

// RoCE lists an address once for each version, and the connection manager prefers the second.
uint8_t gid_index_of(const Device& device, const ibv_port_attr& state, ibv_gid& gid) {
  inet_pton(AF_INET6, device.port().gid.c_str(), &gid);
  uint8_t found = 0;
  for (int index = 0; index < std::min(state.gid_tbl_len, UINT8_MAX + 1); ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(device.context(), device.port().number, index, &entry, 0) != 0 ||
        std::memcmp(&entry.gid, &gid, sizeof gid) != 0)
      continue;
    found = static_cast<uint8_t>(index);
    if (entry.gid_type != IBV_GID_TYPE_ROCE_V1) break;
  }
  return found;
}

class Loopback {
 public:
  explicit Loopback(Device& device)
      : device_(device),
        memory_(Mapping::anonymous(sizeof(Words))),
        words_(*memory_.as<Words>()),
        region_(register_words(IBV_ACCESS_LOCAL_WRITE)),
        channel_(own(ibv_create_comp_channel(device.context()), "create a completion channel")),
        queue_(own(ibv_create_cq(device.context(), 2 * kDepth, nullptr, channel_.get(), 0),
                   "create a completion queue")) {
    // A limit of 0 gives EPERM.
    if (!region_) throw system_error("register a page", errno == EPERM ? ENOMEM : errno);
    uint32_t largest_inline = UINT32_MAX;
    QueuePairShape shape{queue_.get(), nullptr, kDepth, kDepth, sizeof words_.source};
    queue_pair_.reset(try_queue_pair(device, shape, nullptr, largest_inline));
    if (!queue_pair_) throw queue_pair_failure(device, errno);
    grants_inline_ = shape.inline_limit != 0;
    set_nonblocking(channel_->fd);
  }

  bool connect() {
    const auto number = static_cast<uint8_t>(device_.port().number);
    const ibv_port_attr state = device_.query_port();
    ibv_qp_attr wanted{};
    wanted.port_num = wanted.ah_attr.port_num = number;
    wanted.pkey_index = device_.find_partition().value_or(Partition()).index;
    wanted.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    wanted.path_mtu = state.active_mtu;
    wanted.dest_qp_num = queue_pair_->qp_num;
    wanted.timeout = kAckTimeout;
    wanted.retry_cnt = kTransportRetries;
    wanted.ah_attr.dlid = state.lid;
    if (!device_.port().is_infiniband() || needs_global_route(state)) {
      wanted.ah_attr.is_global = 1;
      wanted.ah_attr.grh.hop_limit = 1;
      wanted.ah_attr.grh.sgid_index = gid_index_of(device_, state, wanted.ah_attr.grh.dgid);
    }
    for (const ibv_qp_state next : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
      wanted.qp_state = next;
      if (ibv_modify_qp(queue_pair_.get(), &wanted, attributes_needed(next)) != 0) return false;
    }
    ibv_send_wr work = send_of();
    return carries(work);
  }

  bool wakes_selectively() {
    ibv_send_wr work = send_of(IBV_SEND_SOLICITED);
    if (ibv_req_notify_cq(queue_.get(), 1) != 0 || !carries(work)) return false;
    ibv_cq* queue = nullptr;
    void* context = nullptr;
    if (!await([&] { return ibv_get_cq_event(channel_.get(), &queue, &context) == 0; }))
      return false;
    ibv_ack_cq_events(queue, 1);
    return true;
  }

  // As a link sends: with no key, from memory that changes as soon as the call returns.
  bool sends_inline() {
    ibv_send_wr work = send_of(IBV_SEND_INLINE);
    piece_.lkey = 0;
    return grants_inline_ && carries(work);
  }

  // As a transfer uses one: it is bound, written through, and shut by a send.
  bool has_windows() {
    constexpr unsigned kTypes = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if ((device_.limits().device_cap_flags & kTypes) == 0) return false;
    // The first page is counted against the memlock limit twice otherwise.
    region_.reset();
    region_ = register_words(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    window_.reset(ibv_alloc_mw(device_.protection_domain(), IBV_MW_TYPE_2));
    if (!region_ || !window_) return false;
    const uint32_t key = ibv_inc_rkey(window_->rkey);
    const auto target = reinterpret_cast<uintptr_t>(&words_.sink);
    ibv_send_wr bind{};
    bind.opcode = IBV_WR_BIND_MW;
    bind.send_flags = IBV_SEND_SIGNALED;
    bind.bind_mw = {
        window_.get(), key, {region_.get(), target, sizeof words_.sink, IBV_ACCESS_REMOTE_WRITE}};
    if (!post(bind) || !complete(1)) return false;

    ibv_send_wr work = send_of();
    work.opcode = IBV_WR_RDMA_WRITE;
    work.wr.rdma = {target, key};
    if (!post(work) || !complete(1) || words_.sink != words_.source) return false;

    work = send_of();
    work.opcode = IBV_WR_SEND_WITH_INV;
    work.invalidate_rkey = key;
    return carries(work) && (received_.wc_flags & kInvalidated) != 0 &&
           received_.invalidated_rkey == key;
  }

 private:
  struct Words {
    uint64_t source;
    uint64_t sink;
  };
  static constexpr uint64_t kReceiveId = 1;

  Handle<ibv_mr> register_words(unsigned access) {
    return Handle<ibv_mr>(device_.register_relaxed(Range::of(&words_, sizeof words_), access));
  }

  ibv_send_wr send_of(unsigned flags = 0) {
    words_ = {random_id() | 1, 0};
    piece_ = {reinterpret_cast<uintptr_t>(&words_.source), sizeof words_.source, region_->lkey};
    ibv_send_wr work{};
    work.sg_list = &piece_;
    work.num_sge = 1;
    work.opcode = IBV_WR_SEND;
    work.send_flags = flags | IBV_SEND_SIGNALED;
    return work;
  }

  bool post(ibv_send_wr& work) {
    ibv_send_wr* rejected = nullptr;
    return ibv_post_send(queue_pair_.get(), &work, &rejected) == 0;
  }

  bool carries(ibv_send_wr& work) {
    const uint64_t sent = words_.source;
    ibv_sge room{reinterpret_cast<uintptr_t>(&words_.sink), sizeof words_.sink, region_->lkey};
    ibv_recv_wr receive{kReceiveId, nullptr, &room, 1};
    ibv_recv_wr* rejected = nullptr;
    if (ibv_post_recv(queue_pair_.get(), &receive, &rejected) != 0 || !post(work)) return false;
    if ((work.send_flags & IBV_SEND_INLINE) != 0) words_.source = 0;
    return complete(2) && words_.sink == sent;
  }

  bool complete(int count) {
    ibv_wc completion{};
    for (; count != 0; --count) {
      if (!await([&] { return ibv_poll_cq(queue_.get(), 1, &completion) > 0; }) ||
          completion.status != IBV_WC_SUCCESS)
        return false;
      if (completion.wr_id == kReceiveId) received_ = completion;
    }
    return true;
  }

  // It looks once more after the deadline, since this process may have been stopped.
  static bool await(const auto& has_happened) {
    for (const Nanos deadline = coarse_now() + kPatience;; std::this_thread::yield()) {
      const bool is_late = coarse_now() > deadline;
      if (has_happened()) return true;
      if (is_late) return false;
    }
  }

  Device& device_;
  const Mapping memory_;
  Words& words_;
  // The queue pair goes first, and a window before the registration that it is bound to.
  Handle<ibv_mr> region_;
  Handle<ibv_mw> window_;
  const Handle<ibv_comp_channel> channel_;
  const Handle<ibv_cq> queue_;
  Handle<ibv_qp> queue_pair_;
  bool grants_inline_ = false;
  ibv_sge piece_{};
  ibv_wc received_{};
};

}  // namespace

Abilities try_device(Device& device) {
  Abilities found{true};
  std::optional<Loopback> loopback;
  for (const auto& [ability, step] :
       {std::pair(&found.wakes_selectively, &Loopback::wakes_selectively),
        {&found.sends_inline, &Loopback::sends_inline},
        {&found.has_windows, &Loopback::has_windows}}) {
    // A device that cannot reach itself proves nothing, and may still reach others.
    if (!loopback && !loopback.emplace(device).connect()) break;
    *ability = (*loopback.*step)();
    // A request that fails stops its queue pair.
    if (!*ability) loopback.reset();
  }
  return found;
}

}  // namespace keel::verbs

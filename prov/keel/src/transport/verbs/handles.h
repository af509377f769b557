// Owners of libibverbs and librdmacm objects.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <memory>

#include "base/error.h"
#include "base/fork.h"

namespace keel::verbs {

struct Destroy {
  void operator()(ibv_device** list) const { ibv_free_device_list(list); }
  void operator()(ibv_context* context) const { ibv_close_device(context); }
  void operator()(ibv_pd* domain) const { ibv_dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { ibv_dereg_mr(region); }
  void operator()(ibv_mw* window) const { ibv_dealloc_mw(window); }
  void operator()(ibv_comp_channel* channel) const { ibv_destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { ibv_destroy_cq(queue); }
  void operator()(ibv_srq* queue) const { ibv_destroy_srq(queue); }
  void operator()(ibv_qp* pair) const { ibv_destroy_qp(pair); }
  void operator()(rdma_cm_id* id) const { rdma_destroy_id(id); }
  void operator()(rdma_event_channel* channel) const {
    keep_on_fork(channel->fd);
    rdma_destroy_event_channel(channel);
  }
};

template <class T>
using Handle = std::unique_ptr<T, Destroy>;

// Owns the result of a call that sets errno, or throws if it is null.
template <class T>
Handle<T> own(T* object, const char* action) {
  if (object == nullptr) throw system_error(action);
  return Handle<T>(object);
}

// For the calls that return an errno value, which some providers negate.
inline void require_success(int result, const char* action) {
  if (result != 0) throw system_error(action, result == -1 ? errno : std::abs(result));
}

// Puts a queue pair, if there is one, in the error state, which flushes its requests.
inline void halt(ibv_qp* queue_pair) {
  ibv_qp_attr wanted{};
  wanted.qp_state = IBV_QPS_ERR;
  if (queue_pair != nullptr) ibv_modify_qp(queue_pair, &wanted, IBV_QP_STATE);
}

// A forked child that kept the channel would keep a dead parent's connections up.
inline Handle<rdma_event_channel> open_channel() {
  auto channel = own(rdma_create_event_channel(), "open the RDMA connection manager (rdma_ucm)");
  close_on_fork(channel->fd);
  return channel;
}

inline Handle<rdma_cm_id> create_id(rdma_event_channel& channel, void* context) {
  rdma_cm_id* id = nullptr;
  checked(rdma_create_id(&channel, &id, context, RDMA_PS_TCP), "create an RDMA connection id");
  return Handle<rdma_cm_id>(id);
}

}  // namespace keel::verbs

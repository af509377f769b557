// An event of the connection manager, which outlives its acknowledgement.
#pragma once

#include <cstring>

#include "transport/verbs/handles.h"
#include "transport/verbs/handshake.h"

namespace keel::verbs {

struct CmEvent {
  // The original is acknowledged at once, because destroying an id waits until its events are
  // acknowledged.
  explicit CmEvent(rdma_cm_event* original)
      : type(original->event),
        id(original->id),
        status(original->status),
        peer(original->param.conn) {
    if (peer.private_data == nullptr) peer.private_data_len = 0;
    if (peer.private_data_len != 0) std::memcpy(data, peer.private_data, peer.private_data_len);
    peer.private_data = nullptr;
    rdma_ack_cm_event(original);
  }

  // The kernel itself refuses in a process's name when its backlog is full or it drops an attempt.
  bool has_hello() const { return peer.private_data_len != 0 && data[0] != std::byte{0}; }
  Hello hello() const { return Hello::parse(data, peer.private_data_len); }

  rdma_cm_event_type type;
  rdma_cm_id* id;
  int status;
  // The other end's limits, already turned round to our point of view.
  rdma_conn_param peer;
  std::byte data[UINT8_MAX];
};

}  // namespace keel::verbs

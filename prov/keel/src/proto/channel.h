// One face for both transports' links, so that each protocol is written once. The choice is a
// predictable branch, and shared memory's side of it is inlined.
#pragma once

#include "transport/shm/link.h"
#include "transport/verbs/verbs.h"

namespace keel::proto {

class Channel {
 public:
  Channel() = default;
  explicit Channel(Link& link) : link_(&link), is_local_(link.kind == Link::Kind::shm) {}

  explicit operator bool() const { return link_ != nullptr; }
  Link& link() const { return *link_; }
  bool is_ready() const { return link_ != nullptr && link_->state == Link::State::ready; }
  // On shared memory, direct access competes with packets; on verbs it always wins.
  bool is_local() const { return is_local_; }
  shm::Link& local() const { return static_cast<shm::Link&>(*link_); }
  verbs::Link& remote() const { return static_cast<verbs::Link&>(*link_); }

  // Room for the payload of the next packet, or null if there is none now. `commit` must follow.
  std::byte* reserve(size_t size) const {
    return is_local_ ? local().reserve(size) : remote().reserve(size);
  }
  // Copies part of `data` to somewhere in that room, in the way that suits it.
  void fill(std::byte* payload, const IoList& data, size_t offset, size_t size) const {
    is_local_ ? local().fill(payload, data, offset, size) : data.copy_out(offset, payload, size);
  }
  void commit(const PacketHeader& header, size_t size, Urgency urgency = Urgency::normal) const {
    is_local_ ? local().commit(header, size) : remote().commit(header, size, urgency);
  }

  // A packet has reached the peer once `arrived` has caught up with `sent` as it was after it.
  uint64_t sent() const { return is_local_ ? 0 : remote().sent(); }
  uint64_t arrived() const { return is_local_ ? 0 : remote().arrived(); }
  bool settle() const { return is_local_ || remote().settle(); }

  RemoteKey make_rkey(std::byte* data, size_t size, Access access) const {
    return is_local_ ? local().make_rkey(data, access) : remote().make_rkey(data, size, access);
  }
  void release_rkey(RemoteKey& rkey) const {
    if (rkey) is_local_ ? local().release_rkey(rkey) : remote().release_rkey(rkey);
    rkey = {};
  }
  Direct read(std::byte* to, size_t size, RemoteBuffer from, void* transfer) const {
    return is_local_ ? local().read(to, size, from) : remote().read(to, size, from, transfer);
  }
  Direct write(const std::byte* from, size_t size, RemoteBuffer to, void* transfer) const {
    return is_local_ ? local().write(from, size, to) : remote().write(from, size, to, transfer);
  }

  void abort(Error cause) const {
    is_local_ ? local().abort(std::move(cause)) : remote().abort(std::move(cause));
  }
  std::string reason() const { return is_local_ ? local().reason() : remote().reason(); }

  void count_eager(Stats& stats, size_t size) const {
    (is_local_ ? stats.shm_eager_bytes : stats.verbs_eager_bytes) += size;
  }
  void count_pipelined(Stats& stats, size_t size) const {
    (is_local_ ? stats.shm_pipelined_bytes : stats.verbs_pipelined_bytes) += size;
  }

 private:
  Link* link_ = nullptr;
  bool is_local_ = false;
};

}  // namespace keel::proto

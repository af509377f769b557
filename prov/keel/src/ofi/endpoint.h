// fid_ep. messages.cpp, rma.cpp and atomics.cpp have its data transfer calls.
#pragma once

#include <rdma/fi_atomic.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "inspect/responder.h"
#include "ofi/address_vector.h"
#include "ofi/completion_queue.h"
#include "ofi/counter.h"

namespace keel::ofi {

extern fi_ops_msg message_table;
extern fi_ops_tagged tagged_table;
extern fi_ops_rma rma_table;
extern fi_ops_atomic atomic_table;
int query_atomic(fid_domain* domain, fi_datatype datatype, fi_op operation,
                 fi_atomic_attr* attributes, uint64_t flags);

// The flags of one direction's calls.
class CallFlags {
 public:
  // For a call that takes no flags.
  uint64_t implied() const { return implied_; }
  // For a call that takes flags. Throws if any is not `allowed`.
  uint64_t given(uint64_t flags, uint64_t allowed) const {
    require((flags & ~allowed) == 0, FI_EBADFLAGS, "the call has flags that it does not support");
    return flags | forced_;
  }

  uint64_t defaults() const { return defaults_; }
  void set_defaults(uint64_t flags) {
    defaults_ = flags;
    implied_ = defaults_ | forced_;
  }
  // FI_COMPLETION, unless the queue was bound with FI_SELECTIVE_COMPLETION.
  void force(uint64_t flags) {
    forced_ = flags;
    implied_ = defaults_ | forced_;
  }

 private:
  uint64_t implied_ = 0;
  uint64_t defaults_ = 0;
  uint64_t forced_ = 0;
};

struct OpFlags {
  // For FI_GETOPSFLAG and FI_SETOPSFLAG, whose flags name one direction.
  void exchange(int command, uint64_t& flags);

  CallFlags transmit;
  CallFlags receive;
};

// The side of an endpoint that a call uses.
enum Side { kTransmitSide, kReceiveSide };

class Endpoint : public Object<Endpoint, fid_ep, FI_CLASS_EP> {
 public:
  // `mpi` is the MPI whose library has opened the endpoint.
  Endpoint(Domain& domain, const fi_info* info, void* context, inspect::Mpi mpi);
  ~Endpoint();

  int bind(struct fid* other, uint64_t flags);
  int control(int command, void* argument);
  static void* extension(const char* name);
  void set_name(const Address& name);

  Domain& domain() const { return *domain_; }
  core::Worker& worker() { return worker_; }
  proto::Protocols& protocols() { return worker_.protocols(); }

  // Runs `body(endpoint)` under the worker's lock, for a data transfer call.
  template <class Body>
  static ssize_t transfer(fid_ep* handle, Body body) noexcept {
    Endpoint& endpoint = of(handle);
    const std::lock_guard lock(endpoint.worker_.lock);
    try {
      require(endpoint.enabled_, FI_EOPBADSTATE, "the endpoint is not enabled");
      return body(endpoint);
    } catch (const std::bad_alloc&) {
      return endpoint.worker_.call_lacked_memory();
    } catch (...) {
      return endpoint.call_failed();
    }
  }

  // As `transfer`, for a fast path. Returns false, having done nothing, if the call needs more.
  template <Side Which, class Body>
  static bool try_transfer(fid_ep* handle, Body body) noexcept {
    Endpoint& endpoint = of(handle);
    OptionalLock& lock = endpoint.worker_.lock;
    // `body` is inlined twice, so that neither copy has to test how the lock was entered.
    if (lock.try_enter_alone()) [[likely]] {
      const bool is_done = endpoint.can_report_[Which] && body(endpoint);
      lock.leave_alone();
      return is_done;
    }
    if (!lock.try_lock_if_on()) return false;
    const std::lock_guard guard(lock, std::adopt_lock);
    return endpoint.can_report_[Which] && body(endpoint);
  }

  // With no queue or counter, the application could never learn that its buffer is free again.
  void require_reporting(Side side, uint64_t flags) const {
    require(can_report_[side] || (flags & FI_INJECT) != 0, FI_ENOCQ,
            "no completion queue or counter is bound for this direction");
  }

  OpFlags op_flags;
  const bool directs_receives;

 private:
  void bind_queue(CompletionQueue& queue, uint64_t flags);
  void bind_counter(Counter& counter, uint64_t flags);
  void note_bindings();
  [[gnu::cold]] int call_failed() noexcept;

  Use<Domain> domain_;
  const inspect::Mpi mpi_;
  bool enabled_ = false;
  // By Side. Both are false until the endpoint is enabled.
  bool can_report_[2] = {};
  std::optional<Use<AddressVector>> vector_;
  std::optional<Use<EventQueue>> event_queue_;
  std::vector<Use<CompletionQueue>> queues_;
  std::vector<Use<Counter>> counters_;
  core::Worker::Options options_;
  core::Worker worker_;
  // Made by fi_enable, since nothing would answer keel-info before then.
  std::optional<inspect::Responder> responder_;
};

// The inject calls have no completion, and so no level of completion either.
inline uint64_t implied_send_flags(const Endpoint& endpoint, uint64_t extra) {
  return (extra & FI_INJECT) != 0 ? extra : extra | endpoint.op_flags.transmit.implied();
}

inline bool is_buffer(const void* data, size_t size) {
  return (data != nullptr || size == 0) && size <= kLargestMessage;
}

// Both overloads check the caller's pointers and lengths.
inline IoList buffer_of(const void* data, size_t size) {
  require(is_buffer(data, size), FI_EINVAL, "the buffer is null or its length is absurd");
  return {data, size};
}
IoList buffer_of(const iovec* parts, size_t count);

// Only a buffer in one piece is accessed directly.
inline memory::Desc desc_of(void** descs, size_t count) {
  return descs != nullptr && count == 1 ? memory::desc_of(descs[0]) : memory::Desc::none;
}

constexpr uint64_t kTransmitFlags = kTransmitOpFlags | FI_REMOTE_CQ_DATA | FI_MORE | FI_FENCE;

inline void require_injectable(uint64_t flags, size_t size) {
  require((flags & FI_INJECT) == 0 || size <= proto::kInjectLimit, FI_EMSGSIZE,
          "the buffer is longer than inject_size");
}

}  // namespace keel::ofi

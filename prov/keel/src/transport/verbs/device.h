// An open RDMA device: what all endpoints of a domain share.
#pragma once

#include "memory/cache.h"
#include "transport/verbs/handles.h"
#include "transport/verbs/ports.h"

namespace keel::verbs {

// The context of each of our queue pairs, shared receive queues and completion queues.
class EventTarget {
 public:
  virtual void on_device_event(ibv_event_type event) = 0;

 protected:
  ~EventTarget() = default;
};

class Device final : public memory::Registrar {
 public:
  Device(Port port, const Settings& settings, Stats& stats);

  const Port& port() const { return port_; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* protection_domain() const { return domain_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  // The most that one work request moves.
  size_t largest_transfer() const { return largest_transfer_; }
  // When soft RoCE retransmits a request, it runs the binds behind it again, and they fail.
  bool repeats_binds() const { return limits_.vendor_id == kSoftRoceVendor; }
  // mlx5 cannot bind a window longer than 2 GiB, and no query says so.
  size_t largest_rkey() const { return has_windows_ ? size_t{1} << 31 : SIZE_MAX; }
  memory::Cache& cache() { return cache_; }

  // Whether peers reach this registration through windows; if not, they get its own key.
  bool uses_windows(const memory::Registration& registration) const {
    return has_windows_ && (registration.rights() & memory::kLocalWrite) != 0;
  }

  // Passes asynchronous events to their targets.
  void dispatch_events();
  bool has_failed() const { return failed_; }

  Pinned pin(Range range, unsigned rights) override;
  void unpin(void* handle) override;
  size_t pin_budget() const override;

 private:
  static constexpr uint32_t kSoftRoceVendor = 0xffffff;

  const Port port_;
  // Our own context: librdmacm's is shared with other libraries, which read its events.
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;
  ibv_device_attr limits_{};
  size_t largest_transfer_ = 0;
  bool has_windows_ = false;
  bool failed_ = false;
  memory::Cache cache_;
};

}  // namespace keel::verbs

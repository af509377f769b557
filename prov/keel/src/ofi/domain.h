// fid_domain.
#pragma once

#include <rdma/fi_domain.h>

#include <functional>
#include <mutex>

#include "core/async_progress.h"
#include "core/worker_group.h"
#include "ofi/event_queue.h"

namespace keel::ofi {

class Endpoint;

class Domain : public Object<Domain, fid_domain, FI_CLASS_DOMAIN> {
 public:
  Domain(Fabric& fabric, const fi_info* info, void* context);
  ~Domain();

  int bind(struct fid* other, uint64_t flags);
  static int control(int command, void* argument);
  static void* extension(const char* name);

  Fabric& fabric() const { return *fabric_; }
  // A control call that touches a worker, queue or counter needs a Visit, since any thread may make
  // the call.
  [[nodiscard]] LockBias::Visit visit() { return LockBias::Visit(resources.bias); }

  static int mr_bits_of(int mode);
  static bool gets_device_keys(const fi_info& info);
  // Whether it has the locking, progress and address format that `info` promises.
  bool suits(const fi_info& info) const;

  // Calls `visit` for every open domain. No domain or endpoint opens or closes meanwhile.
  static void for_each_domain(const std::function<void(Domain&)>& visit);
  const std::vector<Endpoint*>& endpoints() const { return endpoints_; }
  // For domains that are never closed: sends what they still owe, and prints their counters.
  static void at_exit() noexcept;

  // Whether a thread drives the endpoints while the application does not.
  bool has_background_progress() const { return async_progress_.has_value(); }
  // For the user: what that thread does, or why there is none.
  const std::string& progress_status() const { return progress_status_; }
  // From `enable` to `disable`, the worker's peers are served whether or not the application polls.
  // The caller of either must hold a LockBias::Visit.
  void enable(core::Worker& worker);
  void disable(core::Worker& worker) noexcept;

  // `add`, `close` and `stats` take `mutex` themselves.
  void add(Endpoint& endpoint);
  // Closes the endpoint's worker, which may take long.
  void close(Endpoint& endpoint) noexcept;
  Stats stats();
  // Throws FI_ENODEV, with the reason, if no transport has a registration cache.
  memory::Cache& cache();

  // For control calls. No data call takes it, and it is never held during a wait.
  std::mutex mutex;
  core::Resources resources;
  core::WorkerGroup workers{resources, mutex};
  const uint32_t address_format;
  const int mr_mode;
  // Whether a region's key may be one that a device serves alone.
  const bool has_device_keys;
  const AuthKey auth_key;

 private:
  void start_thread(bool is_automatic);
  static void stop_threads() noexcept;
  void print_stats(bool may_lock);

  Use<Fabric> fabric_;
  std::optional<Use<EventQueue>> event_queue_;
  std::vector<Endpoint*> endpoints_;
  std::optional<core::AsyncProgress> async_progress_;
  std::string progress_status_;
  bool printed_stats_ = false;
};

}  // namespace keel::ofi

// fid_domain.
#pragma once

#include <rdma/fi_domain.h>

#include <functional>
#include <mutex>

#include "base/pacer.h"
#include "base/threads.h"
#include "ofi/event_queue.h"
#include "proto/engine.h"

namespace keel::ofi {

class Endpoint;
class ProgressThread;
class Waitable;

class Domain : public Object<Domain, fid_domain, FI_CLASS_DOMAIN> {
 public:
  Domain(Fabric& fabric, const fi_info* info, void* context);
  ~Domain();

  int bind(struct fid* other, uint64_t flags);
  static void* extension(const char* name);

  // Whether it has the locking, progress and address format that `info` promises.
  bool suits(const fi_info& info) const;

  // No domain or endpoint opens or closes during the visit.
  static void visit_all(const std::function<void(Domain&)>& visit);
  static void report_unclosed();

  void add(Endpoint& endpoint);
  void remove(Endpoint& endpoint);
  // Needs the lock, held until the engine is gone: closing a region no longer reaches it.
  void retire(proto::Engine& engine);
  // Both need the lock. A follower is attached to every endpoint, as a region's counter must be.
  void follow(Waitable& follower);
  void stop_following(Waitable& follower) { std::erase(followers_, &follower); }
  const std::vector<Endpoint*>& endpoints() const { return endpoints_; }
  const std::vector<proto::Engine*>& engines() const { return engines_; }
  // Needs the lock.
  const Stats& stats();

  // Guards the domain and everything opened on it. Off under FI_THREAD_DOMAIN.
  OptionalLock lock;
  Pacer pacer;
  proto::Resources resources;
  const uint32_t address_format;
  const int mr_mode;
  const AuthKey auth_key;

 private:
  void open_device(const fi_info& info);
  void print_stats();

  Use<Fabric> fabric_;
  std::optional<Use<EventQueue>> event_queue_;
  std::vector<Endpoint*> endpoints_;
  std::vector<proto::Engine*> engines_;
  std::vector<Waitable*> followers_;
  std::unique_ptr<ProgressThread> progress_thread_;
  bool printed_stats_ = false;
};

}  // namespace keel::ofi

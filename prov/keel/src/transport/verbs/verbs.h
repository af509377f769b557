// The verbs transport, or in a build without it, types of the same shape that cannot be made.
#pragma once

#if KEEL_HAVE_VERBS

#include "transport/verbs/transport.h"

#else

#include "base/link.h"
#include "memory/cache.h"
#include "transport/verbs/ports.h"

namespace keel::verbs {

[[noreturn]] inline void absent() {
  throw Error(FI_ENODEV, "no RDMA device was found: this keel was built --without-verbs");
}

// NOLINTBEGIN(readability-convert-member-functions-to-static,readability-named-parameter)
struct Device final : memory::Registrar {
  Device(const Port&, const Settings&, Stats&) { absent(); }
  Pinned pin(Range, unsigned) override { absent(); }
  void unpin(void*) override { absent(); }
  size_t pin_budget() const override { absent(); }
  const Port& port() const { absent(); }
  memory::Cache& cache() { absent(); }
};

struct Link : keel::Link {
  std::byte* reserve(size_t) { absent(); }
  void commit(const PacketHeader&, size_t, Urgency) { absent(); }
  uint64_t sent() const { absent(); }
  uint64_t arrived() const { absent(); }
  bool settle() { absent(); }
  RemoteKey make_rkey(std::byte*, size_t, Access) { absent(); }
  void release_rkey(const RemoteKey&) { absent(); }
  Direct read(std::byte*, size_t, RemoteBuffer, void*) { absent(); }
  Direct write(const std::byte*, size_t, RemoteBuffer, void*) { absent(); }
  void abort(const Error&) { absent(); }
  std::string reason() const { absent(); }
};

struct Transport {
  Transport(const TransportContext&, Device&, uint16_t) { absent(); }
  uint16_t port() const { absent(); }
  Link& connect(const Address&) { absent(); }
  template <class Handler>
  unsigned poll(Handler) {
    absent();
  }

  void service() { absent(); }
  void tick() { absent(); }
  void probe(Link&, Nanos) { absent(); }
  void halt() { absent(); }
  void request_wakeups() { absent(); }
  bool needs_ticks() const { absent(); }
};
// NOLINTEND(readability-convert-member-functions-to-static,readability-named-parameter)

inline std::vector<Port> find_ports() { absent(); }

}  // namespace keel::verbs

#endif

// An RDM endpoint of any provider, through libfabric's public interface alone.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext_keel.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <chrono>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace keel::client {

using Clock = std::chrono::steady_clock;

class Failure : public std::runtime_error {
 public:
  explicit Failure(const std::string& text, int error = 0)
      : std::runtime_error(text), code(error) {}
  // A positive FI_E* value, if libfabric gave one.
  int code;
};

// Throws if a libfabric call failed.
void check(ssize_t result, const char* call);

struct Close {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <class Object>
using Owned = std::unique_ptr<Object, Close>;

// Runs `open(&object)` and owns the result.
template <class Object, class Open>
Owned<Object> opened(const char* call, Open open) {
  Object* object = nullptr;
  check(open(&object), call);
  return Owned<Object>(object);
}

// Throws once a wait has gone on too long. It reads the clock rarely, to suit tight loops.
class Patience {
 public:
  explicit Patience(const char* awaited) : awaited_(awaited) {}
  void spend() {
    if (++rounds_ % 1024 == 0) check_clock();
  }
  void check_clock();

 private:
  const char* awaited_;
  unsigned rounds_ = 0;
  Clock::time_point start_;
};

// The context of an operation, and then its outcome.
struct Request {
  fi_context2 reserved;
  bool done = false;
  int error = 0;
  fi_cq_tagged_entry entry{};
  size_t overflow = 0;
  std::string error_text;
};

struct Name {
  char bytes[128];
};

// What a peer needs to reach a region.
struct Window {
  uint64_t address;
  uint64_t key;
};

struct Options {
  std::string provider = "keel";
  uint64_t caps = FI_TAGGED | FI_MSG | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
  fi_wait_obj wait_object = FI_WAIT_NONE;
  fi_cq_format format = FI_CQ_FORMAT_TAGGED;
  fi_av_type vector_type = FI_AV_TABLE;
  uint64_t queue_flags = 0;
  const char* node = nullptr;
  const char* service = nullptr;
  uint64_t info_flags = 0;
  std::function<void(fi_info& hints)> adjust_hints;
  std::function<void(class Endpoint&)> before_enable;
};

Owned<fi_info> make_hints(const Options& options);
uint32_t api_version();
Owned<fid_fabric> open_fabric(const fi_info& info);

template <class Table>
const Table& open_extension(fid& object, const char* name) {
  void* table = nullptr;
  check(fi_open_ops(&object, name, 0, &table, nullptr), name);
  return *static_cast<Table*>(table);
}

class Endpoint {
 public:
  explicit Endpoint(const Options& options = {});
  // Shares the other's domain.
  Endpoint(const Endpoint& sibling, const Options& options);

  fid_ep* get() const { return endpoint_.get(); }
  const fi_info& info() const { return *domain_->info; }
  fid_fabric* fabric() const { return domain_->fabric.get(); }
  fid_domain* domain() const { return domain_->domain.get(); }
  fid_av* vector() const { return vector_.get(); }
  fid_cq* queue() const { return queue_.get(); }
  // Closes the fid_ep alone.
  void close() { endpoint_.reset(); }

  Name name() const;
  fi_addr_t insert(const Name& name) const;
  Owned<fid_mr> open_region(void* data, size_t size, uint64_t access, Window& window) const;

  // Reads completions into their requests. Those without one go in `unclaimed`.
  void poll() {
    fi_cq_tagged_entry entries[16];
    const ssize_t count = fi_cq_read(queue(), entries, std::size(entries));
    for (ssize_t i = 0; i < count; ++i) {
      Request& request = request_for(entries[i].op_context);
      request.entry = entries[i];
      request.done = true;
    }
    if (count < 0 && count != -FI_EAGAIN) [[unlikely]]
      read_error(count);
  }
  std::vector<Request> unclaimed;

  // Returns the request's error, or 0.
  int outcome(Request& request) {
    for (Patience patience("a completion"); !request.done; patience.spend()) poll();
    return request.error;
  }
  void wait(Request& request) {
    if (outcome(request) != 0) throw Failure(request.error_text, request.error);
  }

  // Repeats a call while it answers -FI_EAGAIN, and throws if it fails.
  template <class Call>
  void retry(const char* name, Call call) {
    ssize_t result = call();
    for (Patience patience(name); result == -FI_EAGAIN; patience.spend(), result = call()) poll();
    if (result != 0) check(result, name);
  }
  template <class Call>
  void start(const char* name, Request& request, Call call) {
    request.done = false;
    request.error = 0;
    retry(name, call);
  }

  void send(fi_addr_t to, const void* data, size_t size, uint64_t tag, Request& request,
            void* desc = nullptr) {
    start("fi_tsend", request,
          [&] { return fi_tsend(get(), data, size, desc, to, tag, &request); });
  }
  void inject(fi_addr_t to, const void* data, size_t size, uint64_t tag) {
    retry("fi_tinject", [&] { return fi_tinject(get(), data, size, to, tag); });
  }
  void receive(fi_addr_t from, void* data, size_t size, uint64_t tag, Request& request,
               uint64_t ignore = 0, void* desc = nullptr) {
    start("fi_trecv", request,
          [&] { return fi_trecv(get(), data, size, desc, from, tag, ignore, &request); });
  }
  void read(fi_addr_t from, void* data, size_t size, Window window, Request& request,
            void* desc = nullptr) {
    start("fi_read", request, [&] {
      return fi_read(get(), data, size, desc, from, window.address, window.key, &request);
    });
  }
  void write(fi_addr_t to, const void* data, size_t size, Window window, Request& request,
             void* desc = nullptr) {
    start("fi_write", request, [&] {
      return fi_write(get(), data, size, desc, to, window.address, window.key, &request);
    });
  }
  void fetch_add(fi_addr_t at, const uint64_t& addend, uint64_t& previous, Window window,
                 Request& request) {
    start("fi_fetch_atomic", request, [&] {
      return fi_fetch_atomic(get(), &addend, 1, nullptr, &previous, nullptr, at, window.address,
                             window.key, FI_UINT64, FI_SUM, &request);
    });
  }
  // Both wait for their completion.
  void send_now(fi_addr_t to, const void* data, size_t size, uint64_t tag = 0);
  void receive_now(fi_addr_t from, void* data, size_t size, uint64_t tag = 0);

  // The rest is for keel alone, and throws for other providers.
  const fi_keel_ops_fabric& fabric_extension() const;
  const fi_keel_ops_domain& domain_extension() const;
  const fi_keel_ops_endpoint& extension() const;
  uint64_t counter(const std::string& name) const;
  struct Rail {
    std::string route;
    uint64_t bytes;
    double share;
  };
  std::vector<Rail> rails(fi_addr_t peer) const;
  // Waits until the path is settled, which needs the peer's progress too.
  fi_keel_peer path(fi_addr_t peer);

 private:
  struct Domain {
    Owned<fi_info> info;
    Owned<fid_fabric> fabric;
    Owned<fid_domain> domain;
  };

  void open(const Options& options);
  Request& request_for(void* context) {
    return context != nullptr ? *static_cast<Request*>(context) : unclaimed.emplace_back();
  }
  void read_error(ssize_t result);

  std::shared_ptr<Domain> domain_;
  Owned<fid_av> vector_;
  Owned<fid_cq> queue_;
  Owned<fid_ep> endpoint_;
};

}  // namespace keel::client

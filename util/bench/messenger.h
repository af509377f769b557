// A Messenger, as two_sided.h wants it, on a libfabric endpoint.
#pragma once

#include "client/endpoint.h"

namespace keel::bench {

class Messenger {
 public:
  // Each kind needs an endpoint of its own.
  enum class Kind { plain, counters, blocking, multi_receive };
  enum class Style { plain, delivered, pieces };

  Messenger(const client::Options& options, Kind kind, bool is_first)
      : Messenger(options, kind, is_first, {}) {}
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;
  // The endpoint must close before the counter that is bound to it.
  ~Messenger() { endpoint.close(); }
  void connect(const client::Name& name) { peer = endpoint.insert(name); }

  bool is_first() const { return is_first_; }
  // Injects a message that is small enough, as an MPI does.
  void send(const void* data, size_t size, uint64_t tag) {
    ++operations_;
    if (style != Style::plain) return send_in_style(data, size, tag);
    size <= inject_size_ ? endpoint.inject(peer, data, size, tag)
                         : endpoint.send(peer, data, size, tag, next_request());
  }
  void receive(void* data, size_t size, uint64_t tag) {
    ++operations_;
    if (style == Style::pieces) return receive_pieces(data, size, tag);
    endpoint.receive(peer, data, size, tag, next_request());
  }
  void probe(uint64_t tag);
  void wait_all() {
    if (kind_ == Kind::counters || kind_ == Kind::blocking) return wait_otherwise();
    for (size_t i = 0; i < started_; ++i) endpoint.wait(requests_[i]);
    started_ = 0;
  }
  // A barrier. It sends rather than injects, since an inject may need later polls to go out.
  void meet();
  client::Request& next_request() { return requests_.at(started_++); }

  client::Endpoint endpoint;
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  Style style = Style::plain;

 private:
  Messenger(const client::Options& options, Kind kind, bool is_first,
            client::Owned<fid_cntr> counter);
  void send_in_style(const void* data, size_t size, uint64_t tag);
  void receive_pieces(void* data, size_t size, uint64_t tag);
  void wait_otherwise();

  const Kind kind_;
  const bool is_first_;
  const size_t inject_size_;
  client::Owned<fid_cntr> counter_;
  std::vector<client::Request> requests_ = std::vector<client::Request>(2048);
  size_t started_ = 0;
  uint64_t operations_ = 0;
};

// Windows of untagged messages, all of which one FI_MULTI_RECV buffer takes.
double multi_receives(Messenger& link, size_t size, size_t steps);

}  // namespace keel::bench

#include "bench/messenger.h"

#include <array>

#include "bench/two_sided.h"

namespace keel::bench {
namespace {

using client::check;
using client::Request;

constexpr size_t kHeaderSize = 64;
constexpr int kTimeoutMilliseconds = 60000;

client::Options options_for(client::Options options, Messenger::Kind kind,
                            client::Owned<fid_cntr>& counter) {
  if (kind == Messenger::Kind::blocking) options.wait_object = FI_WAIT_UNSPEC;
  if (kind == Messenger::Kind::multi_receive) {
    options.caps |= FI_MULTI_RECV;
    options.before_enable = [](client::Endpoint& endpoint) {
      const size_t least = 1;
      check(fi_setopt(&endpoint.get()->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least,
                      sizeof least),
            "fi_setopt");
    };
  }
  if (kind == Messenger::Kind::counters) {
    options.queue_flags = FI_SELECTIVE_COMPLETION;
    options.before_enable = [&counter](client::Endpoint& endpoint) {
      fi_cntr_attr attributes{};
      counter = client::opened<fid_cntr>("fi_cntr_open", [&](fid_cntr** object) {
        return fi_cntr_open(endpoint.domain(), &attributes, object, nullptr);
      });
      check(fi_ep_bind(endpoint.get(), &counter->fid, FI_SEND | FI_RECV), "fi_ep_bind");
    };
  }
  return options;
}

std::array<iovec, 2> pieces_of(const void* data, size_t size) {
  char* bytes = static_cast<char*>(const_cast<void*>(data));
  return {{{bytes, kHeaderSize}, {bytes + kHeaderSize, size - kHeaderSize}}};
}

}  // namespace

Messenger::Messenger(const client::Options& options, Kind kind, bool is_first,
                     client::Owned<fid_cntr> counter)
    : endpoint(options_for(options, kind, counter)),
      kind_(kind),
      is_first_(is_first),
      inject_size_(endpoint.info().tx_attr->inject_size),
      counter_(std::move(counter)) {}

void Messenger::meet() {
  char tokens[2] = {};
  endpoint.receive(peer, &tokens[0], 1, UINT32_MAX, next_request());
  endpoint.send(peer, &tokens[1], 1, UINT32_MAX, next_request());
  operations_ += 2;
  wait_all();
}

void Messenger::send_in_style(const void* data, size_t size, uint64_t tag) {
  Request& request = next_request();
  const iovec part{const_cast<void*>(data), size};
  const fi_msg_tagged call{&part, nullptr, 1, peer, tag, 0, &request, 0};
  endpoint.start("a send", request, [&] {
    return style == Style::delivered
               ? fi_tsendmsg(endpoint.get(), &call, FI_COMPLETION | FI_DELIVERY_COMPLETE)
               : fi_tsendv(endpoint.get(), pieces_of(data, size).data(), nullptr, 2, peer, tag,
                           &request);
  });
}

void Messenger::receive_pieces(void* data, size_t size, uint64_t tag) {
  Request& request = next_request();
  endpoint.start("fi_trecvv", request, [&] {
    return fi_trecvv(endpoint.get(), pieces_of(data, size).data(), nullptr, 2, peer, tag, 0,
                     &request);
  });
}

void Messenger::probe(uint64_t tag) {
  Request request;
  const fi_msg_tagged call{nullptr, nullptr, 0, peer, tag, 0, &request, 0};
  client::Patience patience("a message");
  do {
    patience.spend();
    endpoint.start("a peek", request,
                   [&] { return fi_trecvmsg(endpoint.get(), &call, FI_PEEK | FI_COMPLETION); });
  } while (endpoint.outcome(request) == FI_ENOMSG);
  endpoint.wait(request);
}

void Messenger::wait_otherwise() {
  if (counter_)
    for (client::Patience patience("a counter"); fi_cntr_read(counter_.get()) < operations_;)
      patience.spend();
  for (size_t i = 0; i < started_ && !counter_; ++i)
    while (!requests_[i].done) {
      fi_cq_tagged_entry entry;
      const ssize_t count = fi_cq_sread(endpoint.queue(), &entry, 1, nullptr, kTimeoutMilliseconds);
      if (count != 1) check(count, "fi_cq_sread");
      if (entry.op_context != nullptr) static_cast<Request*>(entry.op_context)->done = true;
    }
  started_ = 0;
}

double multi_receives(Messenger& link, size_t size, size_t steps) {
  const Buffer buffer(kWindow * size, link.is_first() ? 1 : 0);
  client::Endpoint& endpoint = link.endpoint;
  char token = 0;
  const auto send = [&] {
    for (size_t i = 0; i < kWindow; ++i) {
      Request& request = link.next_request();
      endpoint.start("fi_send", request, [&] {
        return fi_send(endpoint.get(), buffer.data() + i * size, size, nullptr, link.peer,
                       &request);
      });
    }
    link.receive(&token, 1, 1);
  };
  const auto receive = [&] {
    Request request;
    const iovec part{buffer.data(), kWindow * size};
    const fi_msg call{&part, nullptr, 1, link.peer, &request, 0};
    endpoint.retry("fi_recvmsg", [&] { return fi_recvmsg(endpoint.get(), &call, FI_MULTI_RECV); });
    for (client::Patience patience("the messages"); (request.entry.flags & FI_MULTI_RECV) == 0;
         patience.spend())
      endpoint.poll();
    link.send(&token, 1, 1);
  };
  const double time = time_steps(steps, [&] {
    link.is_first() ? send() : receive();
    link.wait_all();
  });
  buffer.expect(1);
  return time / kWindow;
}

}  // namespace keel::bench

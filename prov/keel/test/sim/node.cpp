#include "prov/keel/test/sim/node.h"

#include <rdma/fi_domain.h>

#include <cstdlib>

namespace keel::sim {

Address Node::address_of(uint64_t id) {
  Address address;
  address.id = id;
  address.secret[0] = 1;
  return address;
}

Node::Node(Network& network, uint64_t own_id, const proto::ProtocolOptions& options)
    : id(own_id), network_(network) {
  resources.clock = Clock(network.time);
  resources.settings.peer_timeout = network.shape.peer_timeout;
  if (network.shape.has_rails) resources.settings.stripe_unit = 2;
  resources.drivers.push_back(network.make_driver(0));
  if (network.shape.has_fallback) resources.drivers.push_back(network.make_driver(1));
  worker.emplace(resources, core::Worker::Options{address_of(id), {}, {}, options});
  worker->peers().bind(addresses_);
  proto::Completions& completions = worker->protocols().completions;
  completions.transmit_queue = completions.receive_queue = &queue_;
  completions.counter_for(FI_SEND) = &sends;
}

Node::~Node() {
  if (!worker) return;
  network_.kill(id);
  network_.is_being_written.clear();
  // A close that hangs would hide the failure that has brought us here.
  for (int steps = 0; !close_step(); network_.time += kSecond)
    if (++steps == 100000) std::abort();
}

fi_addr_t Node::index_of(uint64_t peer) {
  const fi_addr_t index = addresses_.find(address_of(peer));
  return index != FI_ADDR_NOTAVAIL ? index : addresses_.insert(address_of(peer));
}

void Node::remove_address(uint64_t peer) {
  const fi_addr_t index = index_of(peer);
  worker->peers().forget(index, addresses_.remove(index));
}

int Node::send(uint64_t to, const proto::SendCall& message) {
  const fi_addr_t index = index_of(to);
  return call([&] {
    return message.data.contiguous() && worker->try_send(index, message)
               ? 0
               : worker->send(index, message);
  });
}

int Node::receive(uint64_t source, proto::ReceiveCall wanted) {
  const fi_addr_t index = source != 0 ? index_of(source) : FI_ADDR_UNSPEC;
  return call([&] {
    proto::Rx& rx = worker->protocols().rx;
    if (source != 0) wanted.source = &worker->peers().at(index);
    (wanted.flags & FI_PEEK) != 0    ? rx.peek(wanted)
    : (wanted.flags & FI_CLAIM) != 0 ? rx.receive_claimed(wanted)
                                     : rx.post(wanted);
    return 0;
  });
}

int Node::access(uint64_t target, const RmaCall& rma) {
  const fi_addr_t index = index_of(target);
  return call([&] {
    const bool writes = rma.kind == proto::Kind::write;
    proto::Request& request =
        worker->protocols().tx.prepare_rma(worker->peers().at(index), rma.kind, rma.context,
                                           rma.flags, writes ? FI_WRITE : FI_READ, rma.address);
    size_t size = rma.buffer.size();
    if (rma.kind == proto::Kind::atomic) {
      size = sizeof(uint64_t);
      request.header.flags = proto::kFetches;
      request.header.detail[0] = FI_UINT64;
      request.header.detail[1] = FI_SUM;
      request.data = {rma.buffer.front(), size};
      request.rma().result = {rma.buffer.front() + size, size};
    } else {
      (writes ? request.data : request.rma().result) = rma.buffer;
    }
    request.header.length = 1;
    request.rma().ranges[0] = {rma.address, size, rma.key};
    return worker->submit(request);
  });
}

void Node::progress() {
  const InKeel keel;
  // Every other poll is as fi_cq_read makes it, and so can take the fast path.
  const bool lends = ++polls_ % 2 == 0 && queue_.empty() && loaned_.empty();
  if (lends) queue_.lend(loan_, std::size(loan_));
  worker->progress();
  if (lends) loaned_ = {loan_, queue_.reclaim()};
}

void Node::progress_in_background() {
  const InKeel keel;
  worker->progress_in_background(false);
}

std::byte* Node::reach(RemoteBuffer region, size_t size, Access access) {
  const memory::Region* found = resources.regions.find(region.key);
  const uint64_t right = access == Access::read ? FI_REMOTE_READ : FI_REMOTE_WRITE;
  return found != nullptr && found->check(region.address, size, right) == memory::Verdict::allowed
             ? found->at(region.address)
             : nullptr;
}

bool Node::close_step() {
  if (const InKeel keel; !worker->close_step()) return false;
  worker.reset();
  return true;
}

std::optional<Event> Node::next_event() {
  if (!loaned_.empty()) return Event{std::exchange(loaned_, loaned_.subspan(1)).front(), {}, 0};
  if (queue_.empty()) return std::nullopt;
  Event event{queue_.front().entry, {}, 0};
  if (queue_.front().outcome == proto::Outcome::missed) {
    queue_.pop_miss();
    event.error = Error(FI_ENOMSG);
  } else if (queue_.pop_successes(1, [](size_t, const proto::Completion&) {}) == 0) {
    const proto::Failure failure = queue_.pop_failure();
    event.error = failure.error;
    event.overflow = failure.overflow;
  }
  return event;
}

}  // namespace keel::sim

// A server knows a client by its IP address and port, and only the first comes with a connection.
// So it calls that port, as far as the challenge, which says whose it is.
#include "base/shortage.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {

void Transport::begin_address_check(Call& call) {
  sockaddr_storage from = device_.port().ip.with_port(0);
  sockaddr_storage to = call.peer.ip.with_port(call.peer.port);
  call.check = create_id(nullptr);
  checked(rdma_resolve_addr(call.check.get(), reinterpret_cast<sockaddr*>(&from),
                            reinterpret_cast<sockaddr*>(&to), kResolveTimeoutMs),
          "call a client back");
}

// Whatever goes wrong has the client call again.
void Transport::continue_address_check(Call& call, const CmEvent& event) noexcept {
  Refusal verdict = Refusal::busy;
  try {
    if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED &&
        rdma_resolve_route(call.check.get(), kResolveTimeoutMs) == 0)
      return;
    if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
      Hello hello = own_hello(nullptr, Refusal::none);
      hello.nonce = random_id();
      hello.proof = ProofKey::for_calling(call.peer, context_.auth_key).proof_of(hello);
      rdma_conn_param wanted{};
      wanted.private_data = &hello;
      wanted.private_data_len = sizeof hello;
      wanted.qp_num = kNoQueuePair;
      if (rdma_connect(call.check.get(), &wanted) == 0) return;
    }
    if (event.type == RDMA_CM_EVENT_REJECTED && event.status == kNoListener)
      verdict = Refusal::not_its_address;
    if (event.type == RDMA_CM_EVENT_REJECTED && event.status == kRejectedByConsumer &&
        event.has_hello())
      verdict = event.hello().from == call.peer.id ? Refusal::none : Refusal::not_its_address;
  } catch (...) {
    verdict = is_shortage(current_error()) ? Refusal::busy : Refusal::not_its_address;
  }
  call.check.reset();
  call.verdict_on_address = verdict;
  has_news_ = true;
}

}  // namespace keel::verbs

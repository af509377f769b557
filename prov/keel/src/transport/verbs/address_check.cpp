// A server knows a client by its IP address and port, but a connection shows only the IP address.
// So the server connects back to the stated port, as far as the challenge, which names the endpoint
// that listens there.
#include "base/shortage.h"
#include "transport/verbs/transport.h"

namespace keel::verbs {

void Transport::begin_address_check(Pending& pending) {
  sockaddr_storage from = device_.port().ip.with_port(0);
  sockaddr_storage to = pending.peer.ip.with_port(pending.peer.port);
  pending.check = create_id(nullptr);
  checked(rdma_resolve_addr(pending.check.get(), reinterpret_cast<sockaddr*>(&from),
                            reinterpret_cast<sockaddr*>(&to), kResolveTimeoutMs),
          "connect back to a client");
}

// The verdict is Refusal::busy, so that the client tries again, if the check cannot be finished.
void Transport::continue_address_check(Pending& pending, const CmEvent& event) noexcept {
  Refusal verdict = Refusal::busy;
  try {
    if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED &&
        rdma_resolve_route(pending.check.get(), kResolveTimeoutMs) == 0)
      return;
    if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
      Hello hello = own_hello(nullptr, Refusal::none);
      hello.nonce = random_id();
      hello.proof = ProofKey::for_connecting(pending.peer, context_.auth_key).proof_of(hello);
      rdma_conn_param wanted{};
      wanted.private_data = &hello;
      wanted.private_data_len = sizeof hello;
      wanted.qp_num = kManagementQueuePair;
      if (rdma_connect(pending.check.get(), &wanted) == 0) return;
    }
    if (event.type == RDMA_CM_EVENT_REJECTED && event.status == kNoListener)
      verdict = Refusal::not_its_address;
    if (event.type == RDMA_CM_EVENT_REJECTED && event.status == kRejectedByConsumer &&
        event.has_hello())
      verdict = event.hello().from == pending.peer.id ? Refusal::none : Refusal::not_its_address;
  } catch (...) {
    verdict = is_shortage(current_error()) ? Refusal::busy : Refusal::not_its_address;
  }
  pending.check.reset();
  pending.verdict_on_address = verdict;
  has_news_ = true;
}

}  // namespace keel::verbs

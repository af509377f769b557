// fi_msg(3) and fi_tagged(3). An untagged message is one with tag 0 in queues of its own.
#include "ofi/endpoint.h"

namespace keel::ofi {
namespace {

// Applications pass the kind of the call among its flags, too.
constexpr uint64_t kOwnMessageFlags = FI_MSG | FI_TAGGED | FI_SEND | FI_RECV;
constexpr uint64_t kProbeFlags = FI_PEEK | FI_CLAIM | FI_DISCARD;
// MPICH passes FI_REMOTE_CQ_DATA to its probes. A receive always meets the highest completion
// level.
constexpr uint64_t kReceiveFlags = FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | kCompletionLevels;

ssize_t send(Endpoint& endpoint, fi_addr_t to, const proto::SendCall& message) {
  endpoint.require_reporting(kTransmitSide, message.flags);
  require_injectable(message.flags, message.data.size());
  return endpoint.worker().send(to, message);
}

[[gnu::noinline]] ssize_t send_any_buffer(fid_ep* handle, const void* buffer, size_t size,
                                          void* desc, fi_addr_t to, uint64_t tag, uint64_t data,
                                          void* context, uint64_t extra) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    if ((extra & FI_INJECT) != 0) context = endpoint.fid.context;
    return send(endpoint, to,
                {buffer_of(buffer, size), tag, data, context, implied_send_flags(endpoint, extra),
                 memory::desc_of(desc)});
  });
}

// `Extra` has the kind of the message, and FI_REMOTE_CQ_DATA if `data` is to be sent. Each fi_*
// call gets its own copy of the fast path, in which those flags are constants.
template <uint64_t Extra, bool AnyLink = false>
[[gnu::flatten]] ssize_t send_buffer(fid_ep* handle, const void* buffer, size_t size, void* desc,
                                     fi_addr_t to, uint64_t tag, uint64_t data, void* context);

// Calling a network link makes a function save registers. So only this copy of the fast path does,
// and a job on one node never uses it.
template <uint64_t Extra>
[[gnu::flatten, gnu::noinline]] ssize_t send_by_any_link(fid_ep* handle, const void* buffer,
                                                         size_t size, void* desc, fi_addr_t to,
                                                         uint64_t tag, uint64_t data,
                                                         void* context) {
  return send_buffer<Extra, true>(handle, buffer, size, desc, to, tag, data, context);
}

template <uint64_t Extra, bool AnyLink>
ssize_t send_buffer(fid_ep* handle, const void* buffer, size_t size, void* desc, fi_addr_t to,
                    uint64_t tag, uint64_t data, void* context) {
  bool is_wrong_copy = false;
  const auto try_send = [&](Endpoint& endpoint) {
    is_wrong_copy = !AnyLink && endpoint.worker().has_used_network();
    return !is_wrong_copy &&
           endpoint.worker().try_send<AnyLink>(
               to, {{buffer, size}, tag, data, context, implied_send_flags(endpoint, Extra)});
  };
  // One comparison rejects a null buffer that is not empty. Any other buffer passes if it is small,
  // since its address is then larger than its size.
  if (size <= reinterpret_cast<uintptr_t>(buffer) &&
      Endpoint::try_transfer<kTransmitSide>(handle, try_send)) [[likely]]
    return 0;
  return is_wrong_copy ? send_by_any_link<Extra>(handle, buffer, size, desc, to, tag, data, context)
                       : send_any_buffer(handle, buffer, size, desc, to, tag, data, context, Extra);
}

// Without flags of its own, a call takes the endpoint's.
[[gnu::flatten]] ssize_t send_vector(fid_ep* handle, const fi_msg_tagged& call,
                                     std::optional<uint64_t> flags, uint64_t kind) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    const CallFlags& own = endpoint.op_flags.transmit;
    const uint64_t all =
        kind | (flags ? own.given(*flags & ~kOwnMessageFlags, kTransmitFlags) : own.implied());
    return send(endpoint, call.addr,
                {buffer_of(call.msg_iov, call.iov_count), call.tag, call.data, call.context, all,
                 desc_of(call.desc, call.iov_count)});
  });
}

ssize_t receive(Endpoint& endpoint, fi_addr_t from, proto::ReceiveCall& wanted) {
  endpoint.require_reporting(kReceiveSide, 0);
  proto::Rx& rx = endpoint.protocols().rx;
  const uint64_t probe = wanted.flags & kProbeFlags;
  const bool claims = (probe & (FI_PEEK | FI_CLAIM)) == FI_CLAIM;
  // Progress comes first, so that a peek sees what has arrived.
  if ((probe & FI_PEEK) != 0) endpoint.worker().poll();
  if (endpoint.directs_receives && from != FI_ADDR_UNSPEC && !claims)
    wanted.source = &endpoint.worker().peers().at(from);
  if (probe == 0) [[likely]] {
    require((wanted.flags & FI_MULTI_RECV) == 0 || wanted.into.contiguous(), FI_EINVAL,
            "FI_MULTI_RECV takes exactly one buffer");
    if (wanted.source != nullptr && wanted.source->fails_receives()) [[unlikely]]
      endpoint.worker().reconnect(core::entry_of(*wanted.source));
    rx.post(wanted);
  } else if (claims) {
    if ((probe & FI_DISCARD) != 0) wanted.into = {};
    rx.receive_claimed(wanted);
  } else {
    require((probe & FI_PEEK) != 0 && probe != kProbeFlags, FI_EBADFLAGS,
            "FI_DISCARD needs either FI_PEEK or FI_CLAIM");
    wanted.into = {};
    // A peek is always answered.
    wanted.flags |= FI_COMPLETION;
    rx.peek(wanted);
  }
  endpoint.worker().wake_if_needed();
  return 0;
}

uint64_t implied_receive_flags(const Endpoint& endpoint, uint64_t kind) {
  return kind |
         (endpoint.op_flags.receive.implied() & (kind == FI_TAGGED ? ~FI_MULTI_RECV : ~0ULL));
}

template <uint64_t Kind>
[[gnu::flatten, gnu::noinline]] ssize_t receive_any_buffer(fid_ep* handle, void* buffer,
                                                           size_t size, void* desc, fi_addr_t from,
                                                           uint64_t tag, uint64_t ignore,
                                                           void* context) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    proto::ReceiveCall wanted{buffer_of(buffer, size),
                              tag,
                              ignore,
                              nullptr,
                              context,
                              implied_receive_flags(endpoint, Kind) & ~kProbeFlags,
                              memory::desc_of(desc)};
    return receive(endpoint, from, wanted);
  });
}

// For a fast path. Returns false if the address has yet to be looked up.
bool find_source(Endpoint& endpoint, fi_addr_t from, proto::Peer*& source) {
  if (!endpoint.directs_receives) return true;
  source = endpoint.worker().peers().known(from);
  return source != nullptr || from == FI_ADDR_UNSPEC;
}

template <uint64_t Kind>
ssize_t post_buffer(fid_ep* handle, void* buffer, size_t size, void* desc, fi_addr_t from,
                    uint64_t tag, uint64_t ignore, void* context) {
  // A receive that only joins the queue leaves no work behind, so no sleeper need be woken.
  const auto try_post = [&](Endpoint& endpoint) {
    proto::Peer* source = nullptr;
    return find_source(endpoint, from, source) &&
           endpoint.protocols().rx.try_post({{buffer, size},
                                             tag,
                                             ignore,
                                             source,
                                             context,
                                             implied_receive_flags(endpoint, Kind),
                                             memory::desc_of(desc)});
  };
  if (is_buffer(buffer, size) && Endpoint::try_transfer<kReceiveSide>(handle, try_post)) [[likely]]
    return 0;
  return receive_any_buffer<Kind>(handle, buffer, size, desc, from, tag, ignore, context);
}

template <uint64_t Kind>
[[gnu::flatten, gnu::noinline]] ssize_t receive_large(fid_ep* handle, void* buffer, size_t size,
                                                      void* desc, fi_addr_t from, uint64_t tag,
                                                      uint64_t ignore, void* context) {
  return post_buffer<Kind>(handle, buffer, size, desc, from, tag, ignore, context);
}

// A small buffer is never accessed directly, so its copy of the fast path keeps no `desc`.
template <uint64_t Kind>
[[gnu::flatten]] ssize_t receive_buffer(fid_ep* handle, void* buffer, size_t size, void* desc,
                                        fi_addr_t from, uint64_t tag, uint64_t ignore,
                                        void* context) {
  if (size >= proto::Rendezvous::kSmallestDirect) [[unlikely]]
    return receive_large<Kind>(handle, buffer, size, desc, from, tag, ignore, context);
  return post_buffer<Kind>(handle, buffer, size, nullptr, from, tag, ignore, context);
}

[[gnu::noinline]] ssize_t receive_vector(fid_ep* handle, const fi_msg_tagged& call,
                                         std::optional<uint64_t> flags, uint64_t kind) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) {
    const uint64_t allowed = kReceiveFlags | (kind == FI_TAGGED ? kProbeFlags : FI_MULTI_RECV);
    const uint64_t all =
        flags ? kind | endpoint.op_flags.receive.given(*flags & ~kOwnMessageFlags, allowed)
              : implied_receive_flags(endpoint, kind);
    const bool has_buffer = (all & (FI_PEEK | FI_DISCARD)) == 0;
    proto::ReceiveCall wanted{has_buffer ? buffer_of(call.msg_iov, call.iov_count) : IoList(),
                              call.tag,
                              call.ignore,
                              nullptr,
                              call.context,
                              all,
                              has_buffer ? desc_of(call.desc, call.iov_count) : memory::Desc::none};
    return receive(endpoint, call.addr, wanted);
  });
}

// MPI_Iprobe is called in tight loops, and nearly always finds nothing.
[[gnu::flatten]] ssize_t receive_tagged(fid_ep* handle, const fi_msg_tagged* call, uint64_t flags) {
  if (call == nullptr) return -FI_EINVAL;
  const auto try_miss = [&](Endpoint& endpoint) {
    proto::Peer* source = nullptr;
    return endpoint.worker().quick_poll() && find_source(endpoint, call->addr, source) &&
           endpoint.protocols().rx.try_miss(
               {{}, call->tag, call->ignore, source, call->context, FI_TAGGED});
  };
  const bool is_peek = (flags & ~(kOwnMessageFlags | kReceiveFlags | FI_CLAIM)) == FI_PEEK;
  if (is_peek && Endpoint::try_transfer<kReceiveSide>(handle, try_miss)) return 0;
  return receive_vector(handle, *call, flags, FI_TAGGED);
}

fi_msg_tagged with_tag(const fi_msg& call) {
  return {call.msg_iov, call.desc, call.iov_count, call.addr, 0, 0, call.context, call.data};
}

constexpr uint64_t kWithData = FI_REMOTE_CQ_DATA;

}  // namespace

fi_ops_msg message_table = {
    .size = sizeof(fi_ops_msg),
    .recv =
        [](fid_ep* endpoint, void* buffer, size_t size, void* desc, fi_addr_t from, void* context) {
          return receive_buffer<FI_MSG>(endpoint, buffer, size, desc, from, 0, 0, context);
        },
    .recvv =
        [](fid_ep* endpoint, const iovec* parts, void** desc, size_t count, fi_addr_t from,
           void* context) {
          return receive_vector(endpoint, {parts, desc, count, from, 0, 0, context, 0}, {}, FI_MSG);
        },
    .recvmsg =
        [](fid_ep* endpoint, const fi_msg* call, uint64_t flags) {
          return call != nullptr ? receive_vector(endpoint, with_tag(*call), flags, FI_MSG)
                                 : -FI_EINVAL;
        },
    .send =
        [](fid_ep* endpoint, const void* buffer, size_t size, void* desc, fi_addr_t to,
           void* context) {
          return send_buffer<FI_MSG>(endpoint, buffer, size, desc, to, 0, 0, context);
        },
    .sendv =
        [](fid_ep* endpoint, const iovec* parts, void** desc, size_t count, fi_addr_t to,
           void* context) {
          return send_vector(endpoint, {parts, desc, count, to, 0, 0, context, 0}, {}, FI_MSG);
        },
    .sendmsg =
        [](fid_ep* endpoint, const fi_msg* call, uint64_t flags) {
          return call != nullptr ? send_vector(endpoint, with_tag(*call), flags, FI_MSG)
                                 : -FI_EINVAL;
        },
    .inject =
        [](fid_ep* endpoint, const void* buffer, size_t size, fi_addr_t to) {
          return send_buffer<FI_MSG | FI_INJECT>(endpoint, buffer, size, nullptr, to, 0, 0,
                                                 nullptr);
        },
    .senddata =
        [](fid_ep* endpoint, const void* buffer, size_t size, void* desc, uint64_t data,
           fi_addr_t to, void* context) {
          return send_buffer<FI_MSG | kWithData>(endpoint, buffer, size, desc, to, 0, data,
                                                 context);
        },
    .injectdata =
        [](fid_ep* endpoint, const void* buffer, size_t size, uint64_t data, fi_addr_t to) {
          return send_buffer<FI_MSG | FI_INJECT | kWithData>(endpoint, buffer, size, nullptr, to, 0,
                                                             data, nullptr);
        },
};

fi_ops_tagged tagged_table = {
    .size = sizeof(fi_ops_tagged),
    .recv = receive_buffer<FI_TAGGED>,
    .recvv =
        [](fid_ep* endpoint, const iovec* parts, void** desc, size_t count, fi_addr_t from,
           uint64_t tag, uint64_t ignore, void* context) {
          return receive_vector(endpoint, {parts, desc, count, from, tag, ignore, context, 0}, {},
                                FI_TAGGED);
        },
    .recvmsg = receive_tagged,
    .send =
        [](fid_ep* endpoint, const void* buffer, size_t size, void* desc, fi_addr_t to,
           uint64_t tag, void* context) {
          return send_buffer<FI_TAGGED>(endpoint, buffer, size, desc, to, tag, 0, context);
        },
    .sendv =
        [](fid_ep* endpoint, const iovec* parts, void** desc, size_t count, fi_addr_t to,
           uint64_t tag, void* context) {
          return send_vector(endpoint, {parts, desc, count, to, tag, 0, context, 0}, {}, FI_TAGGED);
        },
    .sendmsg =
        [](fid_ep* endpoint, const fi_msg_tagged* call, uint64_t flags) {
          return call != nullptr ? send_vector(endpoint, *call, flags, FI_TAGGED) : -FI_EINVAL;
        },
    .inject =
        [](fid_ep* endpoint, const void* buffer, size_t size, fi_addr_t to, uint64_t tag) {
          return send_buffer<FI_TAGGED | FI_INJECT>(endpoint, buffer, size, nullptr, to, tag, 0,
                                                    nullptr);
        },
    .senddata =
        [](fid_ep* endpoint, const void* buffer, size_t size, void* desc, uint64_t data,
           fi_addr_t to, uint64_t tag, void* context) {
          return send_buffer<FI_TAGGED | kWithData>(endpoint, buffer, size, desc, to, tag, data,
                                                    context);
        },
    .injectdata =
        [](fid_ep* endpoint, const void* buffer, size_t size, uint64_t data, fi_addr_t to,
           uint64_t tag) {
          return send_buffer<FI_TAGGED | FI_INJECT | kWithData>(endpoint, buffer, size, nullptr, to,
                                                                tag, data, nullptr);
        },
};

}  // namespace keel::ofi

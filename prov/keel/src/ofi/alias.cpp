// An alias turns each call that takes no flags into the endpoint's *msg call, so that the
// endpoint's own calls need not know of aliases.
#include "ofi/alias.h"

#include <rdma/fi_cm.h>

namespace keel::ofi {
namespace {

class Alias : public Object<Alias, fid_ep, FI_CLASS_EP> {
 public:
  Alias(Endpoint& parent, const OpFlags& own_flags);

  int bind(struct fid* other, uint64_t bind_flags) const {
    return endpoint->bind(other, bind_flags);
  }
  int control(int command, void* argument) {
    return command == FI_ENABLE ? endpoint->control(command, argument)
                                : control_flags(*endpoint, flags, command, argument);
  }

  const Use<Endpoint> endpoint;
  OpFlags flags;
};

fid_ep* parent_of(fid_ep* alias) { return &*Alias::of(alias).endpoint; }
fid* parent_of(fid* alias) { return &Alias::of(alias).endpoint->fid; }
uint64_t sending(fid_ep* alias) { return Alias::of(alias).flags.transmit.defaults(); }
uint64_t receiving(fid_ep* alias) { return Alias::of(alias).flags.receive.defaults(); }

// Forwards a call that does not depend on the default flags.
template <auto Table, auto Call>
constexpr auto kPassed = [](auto* alias, auto... arguments) {
  return ((*Alias::of(alias).endpoint).*Table->*Call)(parent_of(alias), arguments...);
};

// Makes the call that takes one buffer from `Call`, which takes an iovec array.
template <auto Call>
constexpr auto kSingle = [](fid_ep* alias, auto* data, size_t size, void* desc, auto... rest) {
  const iovec part{const_cast<void*>(data), size};
  return Call(alias, &part, &desc, 1, rest...);
};

ssize_t alias_recvv(fid_ep* alias, const iovec* parts, void** desc, size_t count, fi_addr_t from,
                    void* context) {
  const fi_msg call{parts, desc, count, from, context, 0};
  return fi_recvmsg(parent_of(alias), &call, receiving(alias));
}

ssize_t alias_sendv(fid_ep* alias, const iovec* parts, void** desc, size_t count, fi_addr_t to,
                    void* context) {
  const fi_msg call{parts, desc, count, to, context, 0};
  return fi_sendmsg(parent_of(alias), &call, sending(alias));
}

ssize_t alias_senddata(fid_ep* alias, const iovec* parts, void** desc, size_t count, uint64_t data,
                       fi_addr_t to, void* context) {
  const fi_msg call{parts, desc, count, to, context, data};
  return fi_sendmsg(parent_of(alias), &call, sending(alias) | FI_REMOTE_CQ_DATA);
}

ssize_t alias_trecvv(fid_ep* alias, const iovec* parts, void** desc, size_t count, fi_addr_t from,
                     uint64_t tag, uint64_t ignore, void* context) {
  const fi_msg_tagged call{parts, desc, count, from, tag, ignore, context, 0};
  return fi_trecvmsg(parent_of(alias), &call, receiving(alias) & ~FI_MULTI_RECV);
}

ssize_t alias_tsendv(fid_ep* alias, const iovec* parts, void** desc, size_t count, fi_addr_t to,
                     uint64_t tag, void* context) {
  const fi_msg_tagged call{parts, desc, count, to, tag, 0, context, 0};
  return fi_tsendmsg(parent_of(alias), &call, sending(alias));
}

ssize_t alias_tsenddata(fid_ep* alias, const iovec* parts, void** desc, size_t count, uint64_t data,
                        fi_addr_t to, uint64_t tag, void* context) {
  const fi_msg_tagged call{parts, desc, count, to, tag, 0, context, data};
  return fi_tsendmsg(parent_of(alias), &call, sending(alias) | FI_REMOTE_CQ_DATA);
}

// The endpoint cuts a remote range to the length of the local buffer.
template <auto Call>
ssize_t alias_rmav(fid_ep* alias, const iovec* parts, void** desc, size_t count, fi_addr_t peer,
                   uint64_t address, uint64_t key, void* context) {
  const fi_rma_iov range{address, SIZE_MAX, key};
  const fi_msg_rma call{parts, desc, count, peer, &range, 1, context, 0};
  return Call(parent_of(alias), &call, sending(alias));
}

ssize_t alias_writedata(fid_ep* alias, const iovec* parts, void** desc, size_t count, uint64_t data,
                        fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
  const fi_rma_iov range{address, SIZE_MAX, key};
  const fi_msg_rma call{parts, desc, count, peer, &range, 1, context, data};
  return fi_writemsg(parent_of(alias), &call, sending(alias) | FI_REMOTE_CQ_DATA);
}

struct AliasAtomic {
  AliasAtomic(const fi_ioc* parts, size_t count, fi_addr_t peer, uint64_t address, uint64_t key,
              fi_datatype datatype, fi_op operation, void* context)
      : range{address, SIZE_MAX, key}, call{parts, nullptr,  count,     peer,    &range,
                                            1,     datatype, operation, context, 0} {}
  AliasAtomic(const AliasAtomic&) = delete;
  AliasAtomic& operator=(const AliasAtomic&) = delete;

  fi_rma_ioc range;
  fi_msg_atomic call;
};

constexpr auto kAtomicv = [](fid_ep* alias, const fi_ioc* operand, void** /*desc*/, size_t count,
                             auto... target) {
  const AliasAtomic atomic(operand, count, target...);
  return fi_atomicmsg(parent_of(alias), &atomic.call, sending(alias));
};

constexpr auto kFetchv = [](fid_ep* alias, const fi_ioc* operand, void** /*desc*/, size_t count,
                            fi_ioc* result, void** /*desc*/, size_t results, auto... target) {
  const AliasAtomic atomic(operand, count, target...);
  return fi_fetch_atomicmsg(parent_of(alias), &atomic.call, result, nullptr, results,
                            sending(alias));
};

constexpr auto kComparev = [](fid_ep* alias, const fi_ioc* operand, void** /*desc*/, size_t count,
                              const fi_ioc* compare, void** /*desc*/, size_t compares,
                              fi_ioc* result, void** /*desc*/, size_t results, auto... target) {
  const AliasAtomic atomic(operand, count, target...);
  return fi_compare_atomicmsg(parent_of(alias), &atomic.call, compare, nullptr, compares, result,
                              nullptr, results, sending(alias));
};

fi_ops_ep alias_ep_table = {sizeof(fi_ops_ep),
                            kPassed<&fid_ep::ops, &fi_ops_ep::cancel>,
                            kPassed<&fid_ep::ops, &fi_ops_ep::getopt>,
                            kPassed<&fid_ep::ops, &fi_ops_ep::setopt>,
                            unsupported,
                            unsupported,
                            unsupported,
                            unsupported};

fi_ops_cm alias_cm_table = {sizeof(fi_ops_cm),
                            kPassed<&fid_ep::cm, &fi_ops_cm::setname>,
                            kPassed<&fid_ep::cm, &fi_ops_cm::getname>,
                            unsupported,
                            unsupported,
                            unsupported,
                            unsupported,
                            unsupported,
                            unsupported,
                            unsupported};

fi_ops_msg alias_msg_table = {sizeof(fi_ops_msg),
                              kSingle<alias_recvv>,
                              alias_recvv,
                              kPassed<&fid_ep::msg, &fi_ops_msg::recvmsg>,
                              kSingle<alias_sendv>,
                              alias_sendv,
                              kPassed<&fid_ep::msg, &fi_ops_msg::sendmsg>,
                              kPassed<&fid_ep::msg, &fi_ops_msg::inject>,
                              kSingle<alias_senddata>,
                              kPassed<&fid_ep::msg, &fi_ops_msg::injectdata>};

fi_ops_tagged alias_tagged_table = {sizeof(fi_ops_tagged),
                                    kSingle<alias_trecvv>,
                                    alias_trecvv,
                                    kPassed<&fid_ep::tagged, &fi_ops_tagged::recvmsg>,
                                    kSingle<alias_tsendv>,
                                    alias_tsendv,
                                    kPassed<&fid_ep::tagged, &fi_ops_tagged::sendmsg>,
                                    kPassed<&fid_ep::tagged, &fi_ops_tagged::inject>,
                                    kSingle<alias_tsenddata>,
                                    kPassed<&fid_ep::tagged, &fi_ops_tagged::injectdata>};

fi_ops_rma alias_rma_table = {sizeof(fi_ops_rma),
                              kSingle<alias_rmav<fi_readmsg>>,
                              alias_rmav<fi_readmsg>,
                              kPassed<&fid_ep::rma, &fi_ops_rma::readmsg>,
                              kSingle<alias_rmav<fi_writemsg>>,
                              alias_rmav<fi_writemsg>,
                              kPassed<&fid_ep::rma, &fi_ops_rma::writemsg>,
                              kPassed<&fid_ep::rma, &fi_ops_rma::inject>,
                              kSingle<alias_writedata>,
                              kPassed<&fid_ep::rma, &fi_ops_rma::injectdata>};

fi_ops_atomic alias_atomic_table = {
    sizeof(fi_ops_atomic),
    [](fid_ep* alias, const void* operand, size_t count, void* /*desc*/, auto... target) {
      const fi_ioc part{const_cast<void*>(operand), count};
      return kAtomicv(alias, &part, nullptr, 1, target...);
    },
    kAtomicv,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::writemsg>,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::inject>,
    [](fid_ep* alias, const void* operand, size_t count, void* /*desc*/, void* result,
       void* /*desc*/, auto... target) {
      fi_ioc parts[] = {{const_cast<void*>(operand), count}, {result, count}};
      return kFetchv(alias, &parts[0], nullptr, 1, &parts[1], nullptr, 1, target...);
    },
    kFetchv,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::readwritemsg>,
    [](fid_ep* alias, const void* operand, size_t count, void* /*desc*/, const void* compare,
       void* /*desc*/, void* result, void* /*desc*/, auto... target) {
      fi_ioc parts[] = {{const_cast<void*>(operand), count},
                        {const_cast<void*>(compare), count},
                        {result, count}};
      return kComparev(alias, &parts[0], nullptr, 1, &parts[1], nullptr, 1, &parts[2], nullptr, 1,
                       target...);
    },
    kComparev,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::compwritemsg>,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::writevalid>,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::readwritevalid>,
    kPassed<&fid_ep::atomic, &fi_ops_atomic::compwritevalid>};

Alias::Alias(Endpoint& parent, const OpFlags& own_flags)
    : Object(parent.fid.context), endpoint(parent), flags(own_flags) {
  ops = &alias_ep_table;
  cm = &alias_cm_table;
  msg = &alias_msg_table;
  tagged = &alias_tagged_table;
  rma = &alias_rma_table;
  atomic = &alias_atomic_table;
  collective = parent.collective;
}

}  // namespace

int control_flags(Endpoint& endpoint, OpFlags& flags, int command, void* argument) {
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG && command != FI_ALIAS)
    return -FI_ENOSYS;
  require(argument != nullptr, FI_EINVAL, "fi_control: the argument is null");
  if (command != FI_ALIAS) {
    flags.exchange(command, *static_cast<uint64_t*>(argument));
    return 0;
  }
  auto call = *static_cast<struct fi_alias*>(argument);
  fid*& handle = required(call.fid, "fi_ep_alias: the pointer for the alias is null");
  OpFlags own = flags;
  own.exchange(FI_SETOPSFLAG, call.flags);
  handle = &(new Alias(endpoint, own))->fid;
  return 0;
}

}  // namespace keel::ofi

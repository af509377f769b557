// fi_atomic(3).
#include "proto/atomics.h"

#include <span>

#include "ofi/endpoint.h"

namespace keel::ofi {
namespace {

using proto::AtomicForm;

constexpr uint64_t kOwnAtomicFlags = FI_ATOMIC | FI_READ | FI_WRITE;

struct Elements {
  const fi_ioc* parts = nullptr;
  size_t count = 0;
};

struct Call {
  AtomicForm form;
  const fi_msg_atomic* message;
  Elements compare;
  Elements result;
  // Absent if the call takes the endpoint's flags.
  std::optional<uint64_t> flags;
  bool injects = false;
};

size_t bytes_of(size_t count, size_t element) {
  require(count <= proto::kAtomicLimit && count * element <= proto::kAtomicLimit, FI_EMSGSIZE,
          "an atomic has more elements than fi_atomicvalid allows");
  return count * element;
}

IoList list_of(Elements elements, size_t element) {
  require(elements.count <= IoList::kCapacity && (elements.parts != nullptr || elements.count == 0),
          FI_EINVAL, "an atomic's iov is null or longer than iov_limit");
  IoList list;
  for (const fi_ioc& part : std::span(elements.parts, elements.count)) {
    require(part.addr != nullptr || part.count == 0, FI_EINVAL, "an atomic's buffer is null");
    list.append(part.addr, bytes_of(part.count, element));
  }
  return list;
}

ssize_t start(Endpoint& endpoint, const Call& call) {
  const fi_msg_atomic& message = required(call.message, "msg is null");
  const auto datatype = static_cast<unsigned>(enum_value(message.datatype));
  const auto code = static_cast<unsigned>(enum_value(message.op));
  require(proto::is_valid_atomic(datatype, code, call.form), FI_EOPNOTSUPP,
          "this atomic call does not take that operation on that datatype");
  const CallFlags& own = endpoint.op_flags.transmit;
  uint64_t flags = call.injects ? FI_INJECT
                   : call.flags ? own.given(*call.flags & ~kOwnAtomicFlags, kTransmitFlags)
                                : own.implied();
  if (call.form != AtomicForm::plain) flags &= ~FI_REMOTE_CQ_DATA;
  endpoint.require_reporting(kTransmitSide, call.form == AtomicForm::plain ? flags : 0);

  const size_t element = proto::datatype_size(datatype);
  const bool modifies = code != FI_ATOMIC_READ;
  const IoList operand =
      modifies ? list_of({message.msg_iov, message.iov_count}, element) : IoList();
  const IoList compare = list_of(call.compare, element);
  const IoList result = list_of(call.result, element);
  const size_t size = bytes_of(modifies ? operand.size() : result.size(), 1);
  require((call.form == AtomicForm::plain || result.size() == size) &&
              (call.form != AtomicForm::comparing || compare.size() == size),
          FI_EINVAL, "an atomic's buffers differ in their counts");
  require(message.rma_iov != nullptr && message.rma_iov_count != 0 &&
              message.rma_iov_count <= proto::kMostRanges,
          FI_EINVAL, "an atomic needs from 1 to rma_iov_limit remote ranges");
  proto::TargetRange ranges[proto::kMostRanges];
  size_t left = size;
  for (size_t i = 0; i < message.rma_iov_count; ++i) {
    const fi_rma_ioc& range = message.rma_iov[i];
    ranges[i] = {range.addr, std::min(left, std::min(left, range.count) * element), range.key};
    left -= ranges[i].size;
  }
  require(left == 0, FI_EINVAL, "the remote ranges are shorter than the local buffer");

  const bool fetches = call.form != AtomicForm::plain;
  proto::Request& request = endpoint.protocols().tx.prepare_rma(
      endpoint.worker().peers().at(message.addr), proto::Kind::atomic, message.context, flags,
      FI_ATOMIC | (fetches ? FI_READ : FI_WRITE), message.data);
  if (fetches) request.header.flags |= proto::kFetches;
  request.header.detail[0] = static_cast<uint8_t>(datatype);
  request.header.detail[1] = static_cast<uint8_t>(code);
  request.header.length = static_cast<uint32_t>(message.rma_iov_count);
  request.data = operand;
  proto::RmaArguments& rma = request.rma();
  for (size_t i = 0; i < message.rma_iov_count; ++i) rma.ranges[i] = ranges[i];
  rma.compare = compare;
  rma.result = result;
  return endpoint.worker().submit(request);
}

ssize_t run(fid_ep* handle, const Call& call) {
  return Endpoint::transfer(handle, [&](Endpoint& endpoint) { return start(endpoint, call); });
}

// The arguments that all calls but the three *msg ones end with.
struct Target {
  fi_addr_t peer;
  uint64_t address;
  uint64_t key;
  fi_datatype datatype;
  fi_op operation;
  void* context;
};

ssize_t run_vectors(fid_ep* handle, AtomicForm form, Elements operand, Elements compare,
                    Elements result, const Target& target, bool injects = false) {
  const fi_rma_ioc range{target.address, SIZE_MAX, target.key};
  const fi_msg_atomic message{operand.parts,  nullptr, operand.count,   target.peer,
                              &range,         1,       target.datatype, target.operation,
                              target.context, 0};
  return run(handle, {form, &message, compare, result, {}, injects});
}

ssize_t run_buffers(fid_ep* handle, AtomicForm form, size_t count, const void* operand,
                    const void* compare, void* result, const Target& target, bool injects = false) {
  const fi_ioc parts[] = {
      {const_cast<void*>(operand), count}, {const_cast<void*>(compare), count}, {result, count}};
  return run_vectors(handle, form, {&parts[0], 1},
                     {&parts[1], form == AtomicForm::comparing ? 1U : 0U},
                     {&parts[2], form != AtomicForm::plain ? 1U : 0U}, target, injects);
}

int count_valid(fi_datatype datatype, fi_op operation, AtomicForm form, size_t* count) {
  const auto type = static_cast<unsigned>(enum_value(datatype));
  if (!proto::is_valid_atomic(type, static_cast<unsigned>(enum_value(operation)), form))
    return -FI_EOPNOTSUPP;
  if (count != nullptr) *count = proto::kAtomicLimit / proto::datatype_size(type);
  return 0;
}

template <AtomicForm Form>
int valid(fid_ep* /*endpoint*/, fi_datatype datatype, fi_op operation, size_t* count) {
  return count_valid(datatype, operation, Form, count);
}

}  // namespace

int query_atomic(fid_domain* /*domain*/, fi_datatype datatype, fi_op operation,
                 fi_atomic_attr* attributes, uint64_t flags) {
  if ((flags & FI_TAGGED) != 0) return -FI_EOPNOTSUPP;
  if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
  const AtomicForm form = flags == 0                 ? AtomicForm::plain
                          : flags == FI_FETCH_ATOMIC ? AtomicForm::fetching
                                                     : AtomicForm::comparing;
  size_t count = 0;
  const int result = count_valid(datatype, operation, form, &count);
  if (result == 0 && attributes != nullptr) *attributes = {count, proto::kAtomicLimit / count};
  return result;
}

fi_ops_atomic atomic_table = {
    .size = sizeof(fi_ops_atomic),
    .write =
        [](fid_ep* endpoint, const void* operand, size_t count, void* /*desc*/, auto... target) {
          return run_buffers(endpoint, AtomicForm::plain, count, operand, nullptr, nullptr,
                             {target...});
        },
    .writev =
        [](fid_ep* endpoint, const fi_ioc* operand, void** /*desc*/, size_t count, auto... target) {
          return run_vectors(endpoint, AtomicForm::plain, {operand, count}, {}, {}, {target...});
        },
    .writemsg =
        [](fid_ep* endpoint, const fi_msg_atomic* message, uint64_t flags) {
          return run(endpoint, {AtomicForm::plain, message, {}, {}, flags});
        },
    .inject =
        [](fid_ep* endpoint, const void* operand, size_t count, auto... target) {
          return run_buffers(endpoint, AtomicForm::plain, count, operand, nullptr, nullptr,
                             {target..., endpoint->fid.context}, true);
        },
    .readwrite =
        [](fid_ep* endpoint, const void* operand, size_t count, void* /*desc*/, void* result,
           void* /*result_desc*/, auto... target) {
          return run_buffers(endpoint, AtomicForm::fetching, count, operand, nullptr, result,
                             {target...});
        },
    .readwritev =
        [](fid_ep* endpoint, const fi_ioc* operand, void** /*desc*/, size_t count, fi_ioc* result,
           void** /*result_desc*/, size_t result_count, auto... target) {
          return run_vectors(endpoint, AtomicForm::fetching, {operand, count}, {},
                             {result, result_count}, {target...});
        },
    .readwritemsg =
        [](fid_ep* endpoint, const fi_msg_atomic* message, fi_ioc* result, void** /*result_desc*/,
           size_t result_count, uint64_t flags) {
          return run(endpoint, {AtomicForm::fetching, message, {}, {result, result_count}, flags});
        },
    .compwrite =
        [](fid_ep* endpoint, const void* operand, size_t count, void* /*desc*/, const void* compare,
           void* /*compare_desc*/, void* result, void* /*result_desc*/, auto... target) {
          return run_buffers(endpoint, AtomicForm::comparing, count, operand, compare, result,
                             {target...});
        },
    .compwritev =
        [](fid_ep* endpoint, const fi_ioc* operand, void** /*desc*/, size_t count,
           const fi_ioc* compare, void** /*compare_desc*/, size_t compare_count, fi_ioc* result,
           void** /*result_desc*/, size_t result_count, auto... target) {
          return run_vectors(endpoint, AtomicForm::comparing, {operand, count},
                             {compare, compare_count}, {result, result_count}, {target...});
        },
    .compwritemsg =
        [](fid_ep* endpoint, const fi_msg_atomic* message, const fi_ioc* compare,
           void** /*compare_desc*/, size_t compare_count, fi_ioc* result, void** /*result_desc*/,
           size_t result_count, uint64_t flags) {
          return run(endpoint, {AtomicForm::comparing,
                                message,
                                {compare, compare_count},
                                {result, result_count},
                                flags});
        },
    .writevalid = valid<AtomicForm::plain>,
    .readwritevalid = valid<AtomicForm::fetching>,
    .compwritevalid = valid<AtomicForm::comparing>,
};

}  // namespace keel::ofi

#include "prov/keel/test/sim/model.h"

#include "client/pattern.h"
#include "fabtests/harness/runner.h"

namespace keel::sim {
namespace {

using Type = Operation::Type;

bool takes(const Operation& receive, const Operation& message) {
  return (receive.flags & FI_TAGGED) == (message.flags & FI_TAGGED) &&
         (receive.tag | receive.ignore) == (message.tag | receive.ignore) &&
         (receive.peer == 0 || receive.peer == message.node);
}

bool is_scribbled(const std::byte* data, size_t size) {
  return size == 0 || (data[0] == kScribble && std::memcmp(data, data + 1, size - 1) == 0);
}

}  // namespace

Operation& Model::draft(Type type, uint64_t node, uint64_t peer, uint64_t flags, size_t size) {
  Operation& operation =
      operations_.emplace_back(Operation{type, node, peer, flags, operations_.size()});
  operation.size = size;
  operation.buffer.assign(size, kScribble);
  if (type == Type::send || type == Type::write)
    client::fill_pattern(operation.buffer.data(), size, operation.number);
  return operation;
}

void Model::take_back(Operation& operation) { std::ranges::fill(operation.buffer, kScribble); }

bool Model::is_broken(uint64_t one, uint64_t other) const {
  return cut_.contains(std::minmax(one, other)) || killed_.contains(one) || killed_.contains(other);
}

bool Model::may_fail(uint64_t one, uint64_t other) const {
  return is_broken(one, other) || closing_.contains(one) || closing_.contains(other);
}

void Model::called(Operation& operation, int result) {
  if (result != 0) {
    CHECK(result == -FI_EAGAIN ||
          (operation.is_silent() && may_fail(operation.node, operation.peer)));
    operation.is_over = true;
    return take_back(operation);
  }
  accepted_.push_back(&operation);
  if ((operation.flags & FI_INJECT) != 0) take_back(operation);
  if (operation.is_silent()) operation.is_over = operation.has_succeeded = true;
  if (operation.type == Type::send)
    on_their_way_[{operation.node, operation.peer}].push_back(&operation);
  // A claimed receive has its message already.
  if ((operation.type != Type::receive && operation.type != Type::peek) ||
      operation.match != nullptr)
    return;

  auto& messages = unexpected_[operation.node];
  const auto found =
      std::ranges::find_if(messages, [&](Operation* each) { return takes(operation, *each); });
  if (found != messages.end()) {
    operation.match = *found;
    // A peek leaves the message for others, unless it claims it.
    if (operation.type == Type::receive || (operation.flags & FI_CLAIM) != 0) {
      messages.erase(found);
      operation.match->match = &operation;
    }
  } else if (operation.type == Type::receive) {
    posted_[operation.node].push_back(&operation);
  }
}

void Model::arrived(uint64_t from, uint64_t to, uint64_t number) {
  if (closing_.contains(to)) return;
  Operation& message = operations_.at(number);
  auto& earlier = on_their_way_[{from, to}];
  // Only a broken link or a cancellation loses messages, and none reorders them.
  CHECK(!message.is_void);
  while (!earlier.empty() && earlier.front() != &message &&
         (is_broken(from, to) || earlier.front()->is_cancelled))
    earlier.pop_front();
  CHECK(!earlier.empty() && earlier.front() == &message);
  earlier.pop_front();
  message.has_arrived = true;

  if ((message.flags & FI_FENCE) != 0 && !is_broken(from, to))
    for (const Operation* each : accepted_)
      if (each->number < number && each->type == Type::write && each->node == from &&
          each->peer == to && !each->may_be_refused && !each->is_cancelled &&
          // Its failure may not have been read yet.
          (each->has_succeeded || !loses_acknowledgements))
        CHECK(client::has_pattern(each->remote, each->size, each->number));

  auto& receives = posted_[to];
  const auto found =
      std::ranges::find_if(receives, [&](Operation* each) { return takes(*each, message); });
  if (found == receives.end()) return unexpected_[to].push_back(&message);
  message.match = *found;
  message.match->match = &message;
  receives.erase(found);
}

void Model::withdrawn(uint64_t to, uint64_t number) {
  CHECK(operations_.at(number).is_cancelled);
  cancelled.withdrawn += unexpected_[to].remove(&operations_[number]);
}

void Model::cancelling(Operation& operation) {
  operation.is_cancelled = true;
  posted_[operation.node].remove(&operation);
}

std::vector<Operation*> Model::pending(uint64_t node) const {
  std::vector<Operation*> found;
  for (Operation* each : accepted_)
    if (each->node == node && !each->is_over && each->type != Type::peek) found.push_back(each);
  return found;
}

bool Model::is_put(const std::byte* data) const {
  return std::ranges::any_of(operations_, [&](const Operation& each) {
    return each.type == Type::write && each.buffer.data() == data;
  });
}

void Model::note_cancelled(Operation& operation, const Error& error) {
  const auto says = [&](const char* text) { return error.text().find(text) != std::string::npos; };
  cancelled.abandoned += says("may yet take effect") ? 1 : 0;
  cancelled.by_ending_link += says("by ending the link") ? 1 : 0;
  if (error.code() != FI_ECANCELED) return;
  // It has had no effect.
  CHECK(operation.match == nullptr);
  if (operation.type == Type::write && !operation.may_be_refused && operation.size >= 8)
    CHECK(!client::has_pattern(operation.remote, 8, operation.number));
  if (!says("before it was sent") || operation.type != Type::send) return;
  CHECK(!operation.has_arrived);
  operation.is_void = true;
  ++cancelled.unsent;
}

void Model::check_receive(Operation& receive, const Event& event) {
  const int code = event.error.code();
  if (receive.match == nullptr) {
    posted_[receive.node].remove(&receive);
    // A peer that has closed in good order is no reason.
    const bool has_lost_source = receive.peer != 0 && is_broken(receive.node, receive.peer);
    CHECK(code != 0);
    if (!has_lost_source) CHECK_EQ(code, receive.type == Type::peek ? FI_ENOMSG : FI_ECANCELED);
    CHECK(code != FI_ECANCELED || receive.is_cancelled || has_lost_source);
    return;
  }
  const Operation& message = *receive.match;
  CHECK(event.entry.data == message.number && event.entry.tag == message.tag);
  if (receive.type == Type::peek) return CHECK(code == 0 && event.entry.len == message.size);
  CHECK(code != FI_ECANCELED);
  if (code == FI_ETIMEDOUT && was_given_up(receive)) return;
  if (code == FI_EREMOTEIO && was_given_up(message)) return;
  if (code != 0 && code != FI_ETRUNC) {
    // What was reported as sent outlives a sender that closes.
    return CHECK(is_broken(receive.node, message.node) ||
                 (closing_.contains(message.node) && !message.has_succeeded));
  }
  const size_t held = std::min(message.size, receive.size);
  CHECK_EQ(event.entry.len, held);
  CHECK_EQ(event.overflow, message.size - held);
  CHECK_EQ(code, held < message.size ? FI_ETRUNC : 0);
  CHECK(client::has_pattern(receive.buffer.data(), held, message.number));
  CHECK(is_scribbled(receive.buffer.data() + held, receive.size - held));
}

void Model::check_transmit(Operation& operation, const Event& event) {
  const int code = event.error.code();
  if (code == FI_ECANCELED) return CHECK(operation.is_cancelled);
  if (code == FI_ETIMEDOUT && was_given_up(operation)) return;
  // A send also learns that its receive was given up.
  if (code == FI_EREMOTEIO && operation.match != nullptr && was_given_up(*operation.match)) return;
  if (code == FI_ETIMEDOUT && operation.type == Type::write && loses_acknowledgements) {
    operation.may_be_refused = true;
    return void(++doubtful_puts);
  }
  if (event.error && (operation.may_be_refused || may_fail(operation.node, operation.peer))) return;
  CHECK_EQ(event.error.text(), "");
  CHECK(!operation.must_be_refused);
  if (operation.type == Type::send) {
    if ((operation.flags & FI_DELIVERY_COMPLETE) != 0) CHECK(operation.has_arrived);
    if ((operation.flags & FI_MATCH_COMPLETE) != 0) CHECK(operation.match != nullptr);
  } else if (operation.type == Type::atomic) {
    uint64_t before = 0;
    std::memcpy(&before, &operation.buffer[sizeof before], sizeof before);
    CHECK(fetched_[operation.peer].insert(before).second);
  } else if (operation.type == Type::read) {
    CHECK(client::has_pattern(operation.buffer.data(), operation.size, operation.peer));
  } else if (!operation.may_be_refused) {
    CHECK(client::has_pattern(operation.remote, operation.size, operation.number));
  }
}

void Model::foresee(const Event& event) {
  auto* operation = static_cast<Operation*>(event.entry.op_context);
  if (operation != nullptr && event.error && (event.entry.flags & FI_REMOTE_CQ_DATA) == 0)
    posted_[operation->node].remove(operation);
}

void Model::ended(const Event& event) {
  // The target's notice of a write has no context.
  if (event.entry.op_context == nullptr)
    return CHECK((event.entry.flags & FI_REMOTE_WRITE) != 0 && !event.error);
  Operation& operation = *static_cast<Operation*>(event.entry.op_context);
  CHECK(!operation.is_over);
  operation.is_over = true;
  operation.has_succeeded = !event.error;
  if (operation.is_cancelled && event.error) note_cancelled(operation, event.error);
  const bool receives = operation.type == Type::receive || operation.type == Type::peek;
  receives ? check_receive(operation, event) : check_transmit(operation, event);
  take_back(operation);
}

void Model::began_closing(uint64_t node) {
  closing_.insert(node);
  posted_[node].clear();
  unexpected_[node].clear();
}

void Model::closed(uint64_t node) {
  for (Operation* operation : accepted_) {
    if (operation->node != node) continue;
    operation->is_over = true;
    take_back(*operation);
  }
}

const Operation* Model::unfinished() const {
  for (const Operation* operation : accepted_) {
    const bool is_owed = operation->type == Type::send && operation->has_succeeded &&
                         !is_broken(operation->node, operation->peer) &&
                         !closing_.contains(operation->peer);
    if (is_owed && !operation->has_arrived) return operation;
    // A receive may wait for ever for a message that nobody sends.
    if (!operation->is_over && (operation->type != Type::receive || operation->match != nullptr))
      return operation;
  }
  return nullptr;
}

void Model::check_buffers() const {
  for (const Operation& operation : operations_)
    CHECK(operation.is_over && is_scribbled(operation.buffer.data(), operation.size));
  // Nor may a peer have read one.
  for (const Operation* write : accepted_)
    if (write->type == Type::write && write->is_cancelled && !write->may_be_refused &&
        write->size >= 64)
      CHECK(!is_scribbled(write->remote + write->size - 64, 64));
}

std::pair<uint64_t, uint64_t> Model::sum_of_atomics(uint64_t node) const {
  std::pair<uint64_t, uint64_t> sums;
  for (const Operation* operation : accepted_) {
    if (operation->type != Type::atomic || operation->peer != node) continue;
    sums.first += operation->has_succeeded ? 1 : 0;
    ++sums.second;
  }
  return sums;
}

size_t Model::sends_of(uint64_t node) const {
  return static_cast<size_t>(std::ranges::count_if(accepted_, [&](const Operation* each) {
    return each->type == Type::send && each->node == node;
  }));
}

}  // namespace keel::sim

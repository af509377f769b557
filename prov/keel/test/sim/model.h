// What an application may expect, kept in plain lists and knowing nothing of the protocols.
#pragma once

#include <list>
#include <set>

#include "prov/keel/test/sim/node.h"

namespace keel::sim {

// What the application writes over a buffer that is its own again.
constexpr auto kScribble = std::byte{0xdd};

// Its address is the context of its call.
struct Operation {
  enum class Type { send, receive, peek, write, read, atomic };

  Type type;
  uint64_t node;
  // The other end; for a receive, the one that it names, or 0.
  uint64_t peer;
  uint64_t flags;
  // Also the seed of its bytes, and a message's CQ data.
  uint64_t number;
  uint64_t tag = 0;
  uint64_t ignore = 0;
  std::vector<std::byte> buffer{};
  size_t size = 0;
  // For RMA: the memory at the target, and whether the target may refuse it or must.
  std::byte* remote = nullptr;
  bool may_be_refused = false;
  bool must_be_refused = false;

  // The message that a receive or peek has found, or the receive that a message has met.
  Operation* match = nullptr;
  bool has_arrived = false;
  bool is_cancelled = false;
  // It was cancelled, and must have no effect.
  bool is_void = false;
  bool is_over = false;
  bool has_succeeded = false;

  // 0 for a receive that is not matched.
  uint64_t other_end() const {
    return type != Type::receive ? peer : match != nullptr ? match->node : 0;
  }
  bool is_silent() const { return (flags & FI_COMPLETION) == 0; }
};

// Each check that fails throws.
class Model {
 public:
  // Not yet accepted. Its buffer holds its pattern, if it has something to send.
  Operation& draft(Operation::Type type, uint64_t node, uint64_t peer, uint64_t flags, size_t size);
  // The call has returned this.
  void called(Operation& operation, int result);
  // A message's first packet has been taken.
  void arrived(uint64_t from, uint64_t to, uint64_t number);
  // Its sender's request to drop it has been taken.
  void withdrawn(uint64_t to, uint64_t number);
  void cancelling(Operation& operation);
  void ended(const Event& event);
  // For an event that has yet to be read. A receive that has failed can no longer meet a message,
  // though its peer may have been revived and have sent one.
  void foresee(const Event& event);
  bool is_broken(uint64_t one, uint64_t other) const;
  // Ends the node's operations without a completion.
  void closed(uint64_t node);

  // From now on, operations between these two may fail.
  void cut(uint64_t one, uint64_t other) { cut_.insert(std::minmax(one, other)); }
  void killed(uint64_t node) { killed_.insert(node); }
  void began_closing(uint64_t node);

  std::list<Operation*>& posted(uint64_t node) { return posted_[node]; }
  std::list<Operation*>& unexpected(uint64_t node) { return unexpected_[node]; }
  // The node's operations that await their completion, other than peeks.
  std::vector<Operation*> pending(uint64_t node) const;
  // The first operation that has yet to end, or message that has yet to arrive.
  const Operation* unfinished() const;
  // Checks that nothing has touched a buffer after its operation ended.
  void check_buffers() const;
  // The sum of the atomics on this node that did succeed, and of those that may have.
  std::pair<uint64_t, uint64_t> sum_of_atomics(uint64_t node) const;
  // The node's sends that its counter must have seen.
  size_t sends_of(uint64_t node) const;

  // Whether `data` is the start of a write's buffer.
  bool is_put(const std::byte* data) const;

  // Only these may give up an operation that has begun.
  std::set<uint64_t> servers;
  bool loses_acknowledgements = false;
  size_t doubtful_puts = 0;

  // How operations came to end after a cancellation.
  struct Cancelled {
    size_t unsent = 0;
    size_t withdrawn = 0;
    size_t abandoned = 0;
    size_t by_ending_link = 0;
  } cancelled;

 private:
  void note_cancelled(Operation& operation, const Error& error);
  bool may_fail(uint64_t one, uint64_t other) const;
  bool was_given_up(const Operation& operation) const {
    return operation.is_cancelled && servers.contains(operation.node);
  }
  void check_receive(Operation& receive, const Event& event);
  void check_transmit(Operation& operation, const Event& event);
  static void take_back(Operation& operation);

  std::deque<Operation> operations_;
  std::vector<Operation*> accepted_;
  std::map<uint64_t, std::list<Operation*>> posted_;
  std::map<uint64_t, std::list<Operation*>> unexpected_;
  // By sender and receiver, in the order sent.
  std::map<std::pair<uint64_t, uint64_t>, std::list<Operation*>> on_their_way_;
  std::map<uint64_t, std::set<uint64_t>> fetched_;
  std::set<std::pair<uint64_t, uint64_t>> cut_;
  std::set<uint64_t> killed_;
  std::set<uint64_t> closing_;
};

}  // namespace keel::sim

#include "ofi/completion_queue.h"

#include <cstring>

#include "base/log.h"
#include "memory/mappings.h"

namespace keel::ofi {
namespace {

// A queue that is never empty must still drive progress now and then.
constexpr unsigned kReadsPerProgress = 64;
// prov_errno counts from here, clear of every FI_E* code.
constexpr int kFirstErrorNumber = 1 << 16;

// Each format is a prefix of the next.
size_t entry_size_for(const fi_cq_attr& attributes) {
  constexpr size_t kSizes[] = {sizeof(fi_cq_entry), sizeof(fi_cq_entry), sizeof(fi_cq_msg_entry),
                               sizeof(fi_cq_data_entry), sizeof(fi_cq_tagged_entry)};
  const auto format = static_cast<size_t>(enum_value(attributes.format));
  require(format < std::size(kSizes), FI_ENOSYS, "fi_cq_open: unknown format");
  require((attributes.flags & ~FI_AFFINITY) == 0, FI_EBADFLAGS, "fi_cq_open: unsupported flags");
  return kSizes[format];
}

// Most providers take the threshold itself as the condition, and efa takes a pointer to it. No
// threshold is as large as an address at which there is memory.
size_t threshold_of(const void* condition) {
  const auto number = reinterpret_cast<uintptr_t>(condition);
  const bool is_pointer = number > kLargestQueueSize &&
                          memory::is_accessible(Range::of(condition, sizeof number), false);
  return is_pointer ? *static_cast<const size_t*>(condition) : number;
}

[[gnu::cold, gnu::noinline]] ssize_t refuse_null_buffer() noexcept {
  return guarded([]() -> ssize_t { throw Error(FI_EINVAL, "fi_cq_read: the buffer is null"); });
}

// It makes only tail calls, so it saves no registers.
[[gnu::flatten]] ssize_t read_queue(fid_cq* queue, void* entries, size_t count) {
  return CompletionQueue::of(queue).read(entries, count, nullptr);
}

ssize_t read_queue_error(fid_cq* queue, fi_cq_err_entry* entry, uint64_t /*flags*/) {
  return guarded([&] {
    return CompletionQueue::of(queue).read_error(
        required(entry, "fi_cq_readerr: the entry is null"));
  });
}

fi_ops_cq queue_table = {
    .size = sizeof(fi_ops_cq),
    .read = read_queue,
    .readfrom =
        [](fid_cq* queue, void* entries, size_t count, fi_addr_t* sources) {
          return CompletionQueue::of(queue).read(entries, count, sources);
        },
    .readerr = read_queue_error,
    .sread =
        [](fid_cq* queue, void* entries, size_t count, const void* condition, int timeout_ms) {
          return guarded([&] {
            return CompletionQueue::of(queue).wait_and_read(entries, count, nullptr, condition,
                                                            timeout_ms);
          });
        },
    .sreadfrom =
        [](fid_cq* queue, void* entries, size_t count, fi_addr_t* sources, const void* condition,
           int timeout_ms) {
          return guarded([&] {
            return CompletionQueue::of(queue).wait_and_read(entries, count, sources, condition,
                                                            timeout_ms);
          });
        },
    .signal =
        [](fid_cq* queue) {
          CompletionQueue::of(queue).signal();
          return 0;
        },
    .strerror =
        [](fid_cq* queue, int number, const void* data, char* text, size_t size) {
          return CompletionQueue::of(queue).explain(number, data, text, size);
        },
};

}  // namespace

CompletionQueue::CompletionQueue(Domain& domain, const fi_cq_attr* attributes, void* context)
    : Object(context),
      QueueStorage{proto::CompletionQueue(domain.resources.threaded)},
      Waitable(domain, enum_value(required(attributes, "fi_cq_open: attr is null").wait_obj),
               queue.wakeup),
      entry_size_(entry_size_for(*attributes)),
      has_threshold_(enum_value(attributes->wait_cond) == FI_CQ_COND_THRESHOLD) {
  ops = &queue_table;
  if (workers().wait_fd() >= 0) workers().also_wake_for(interruption_.emplace().fd());
}

inline ssize_t CompletionQueue::take(std::byte* entries, size_t count, fi_addr_t* sources) {
  if (queue.empty()) return -FI_EAGAIN;
  if (queue.front().outcome != proto::Outcome::succeeded) return -FI_EAVAIL;
  // The usual call gets a loop of its own, in which the copy is inlined.
  if (entry_size_ == sizeof(fi_cq_tagged_entry) && sources == nullptr)
    return static_cast<ssize_t>(
        queue.pop_successes(count, [=](size_t i, const proto::Completion& each) {
          std::memcpy(entries + i * sizeof each.entry, &each.entry, sizeof each.entry);
        }));
  return take_any(entries, count, sources);
}

// For a queue that is not empty.
ssize_t CompletionQueue::take_any(std::byte* entries, size_t count, fi_addr_t* sources) {
  if (queue.front().outcome != proto::Outcome::succeeded) return -FI_EAVAIL;
  return static_cast<ssize_t>(
      queue.pop_successes(count, [&](size_t i, const proto::Completion& each) {
        std::memcpy(entries + i * entry_size_, &each.entry, entry_size_);
        if (sources != nullptr) sources[i] = each.source;
      }));
}

inline bool CompletionQueue::is_progress_due() {
  const unsigned reads = reads_.load(std::memory_order_relaxed) + 1;
  reads_.store(reads, std::memory_order_relaxed);
  return reads % kReadsPerProgress == 0;
}

inline ssize_t CompletionQueue::read(void* entries, size_t count, fi_addr_t* sources) noexcept {
  OptionalLock& gate = workers().gate;
  if (entries == nullptr || !queue.empty() || !gate.try_enter_alone())
    return poll_and_take(entries, count, sources);
  if (core::Worker* worker = workers().sole()) [[likely]] {
    if (worker->quick_poll()) {
      gate.leave_alone();
      return -FI_EAGAIN;
    }
    if (sources == nullptr)
      return worker->may_quick_poll_device() ? quick_or_full_poll_into(entries, count)
                                             : poll_into(entries, count);
  }
  gate.leave_alone();
  return poll_and_take(entries, count, sources);
}

ssize_t CompletionQueue::quick_or_full_poll_into(void* entries, size_t count) noexcept {
  if (!workers().sole()->quick_poll_device()) return poll_into(entries, count);
  workers().gate.leave_alone();
  return -FI_EAGAIN;
}

ssize_t CompletionQueue::poll_into(void* entries, size_t count) noexcept {
  core::Worker& worker = *workers().sole();
  const auto leave = [&] {
    worker.lock.leave_alone();
    workers().gate.leave_alone();
  };
  // Another thread may have added a completion since `read` found the queue empty.
  if (!queue.empty() || !worker.lock.try_enter_alone()) [[unlikely]] {
    workers().gate.leave_alone();
    return poll_and_take(entries, count, nullptr);
  }
  auto* first = static_cast<fi_cq_tagged_entry*>(entries);
  queue.lend(first, entry_size_ == sizeof *first ? count : 0);
  const bool worked = worker.progress();
  ssize_t result = queue.reclaim() - first;
  if (result == 0) {
    result =
        queue.empty() ? -FI_EAGAIN : take_any(static_cast<std::byte*>(entries), count, nullptr);
    if (!worked && result < 0) {
      const unsigned quick_polls = worker.allow_quick_polls(std::max(pacer().polls_left(), 1U) - 1);
      const unsigned cost = 1 + (quick_polls != 0 ? quick_polls : worker.extra_poll_cost());
      leave();
      pacer().idle(cost);
      return result;
    }
  }
  leave();
  pacer().busy();
  return result;
}

ssize_t CompletionQueue::poll_and_take(void* entries, size_t count, fi_addr_t* sources) noexcept {
  if (entries == nullptr && count != 0) [[unlikely]]
    return refuse_null_buffer();
  const bool worked = (queue.empty() || count == 0 || is_progress_due()) && workers().progress();
  ssize_t result = -FI_EAGAIN;
  if (!queue.empty()) {
    const std::lock_guard lock(queue.wakeup.lock);
    result = take(static_cast<std::byte*>(entries), count, sources);
  }
  // An error is not counted as work, since a rank that probes in a loop gets nothing else.
  pace(worked || result >= 0);
  return result;
}

ssize_t CompletionQueue::wait_and_read(void* entries, size_t count, fi_addr_t* sources,
                                       const void* condition, int timeout_ms) {
  require(entries != nullptr || count == 0, FI_EINVAL, "fi_cq_sread: the buffer is null");
  const size_t threshold = has_threshold_ ? threshold_of(condition) : 1;
  const size_t enough = std::max<size_t>(std::min(threshold, count), 1);
  std::optional<uint64_t> signals_before;
  ssize_t result = -FI_EAGAIN;
  const bool ended = wait(timeout_ms, OnSignal::end, [&] {
    if (!signals_before) signals_before = signals_seen_;
    if (queue.size() < enough && !queue.has_error() && !take_signal(*signals_before)) return false;
    result = take(static_cast<std::byte*>(entries), count, sources);
    return true;
  });
  return ended ? result : read(entries, count, sources);
}

// A signal ends every wait that is under way, or else the next one.
bool CompletionQueue::take_signal(uint64_t signals_before) {
  // The descriptor stays readable until every sleeper has seen it. It is cleared before `signals_`
  // is read, and raised after `signals_` is changed, so no signal is missed.
  if (interruption_ && queue.wakeup.sleepers == 0 && interrupted_.exchange(false))
    interruption_->clear();
  const uint64_t signals = signals_.load();
  signals_seen_ = signals;
  return signals != signals_before;
}

void CompletionQueue::signal() {
  ++signals_;
  if (!interruption_) return;
  interruption_->raise();
  interrupted_ = true;
}

bool CompletionQueue::may_sleep() {
  return may_sleep_unless([this] { return take_signal(signals_seen_) || !queue.empty(); });
}

// Writes only the fields of libfabric 1.17: the application's structure may end there.
ssize_t CompletionQueue::read_error(fi_cq_err_entry& entry) {
  std::unique_lock lock(queue.wakeup.lock);
  if (queue.empty()) return -FI_EAGAIN;
  const proto::Outcome outcome = queue.front().outcome;
  if (outcome == proto::Outcome::succeeded) return -FI_EAGAIN;
  std::memcpy(&entry, &queue.front().entry, sizeof(fi_cq_tagged_entry));
  if (entry.err_data_size == 0) entry.err_data = nullptr;
  if (outcome == proto::Outcome::failed) {
    describe_failure(entry);
    lock.unlock();
    // The caller may abort at once, and the progress thread may have deferred the cause's log line.
    log::write_deferred();
    return 1;
  }
  queue.pop_miss();
  entry.err = entry.prov_errno = FI_ENOMSG;
  entry.olen = entry.err_data_size = 0;
  return 1;
}

void CompletionQueue::describe_failure(fi_cq_err_entry& entry) {
  proto::Failure failure = queue.pop_failure();
  errors_read_ = (errors_read_ + 1) % kFirstErrorNumber;
  Explanation& explanation = explanations_[errors_read_ % std::size(explanations_)];
  explanation.number = kFirstErrorNumber + errors_read_;
  explanation.error = std::move(failure.error);

  entry.olen = failure.overflow;
  entry.err = explanation.error.code();
  entry.prov_errno = explanation.number;
  if (entry.err == FI_ECANCELED || entry.err == FI_ETRUNC) {
    // Other providers have no err_data for these two errors, so programs read them into
    // uninitialised entries.
    entry.err_data_size = 0;
  } else if (entry.err_data_size != 0 && entry.err_data != nullptr) {
    give_text(explanation.error.what(), static_cast<char*>(entry.err_data), entry.err_data_size);
    entry.err_data_size = std::min(entry.err_data_size, std::strlen(explanation.error.what()) + 1);
  } else {
    // The size stays 0, or a caller that reuses the entry would seem to lend us our own buffer.
    entry.err_data = const_cast<char*>(explanation.error.what());
    entry.err_data_size = 0;
  }
}

const char* CompletionQueue::explain(int number, const void* data, char* text, size_t size) {
  const std::lock_guard lock(queue.wakeup.lock);
  for (const Explanation& explanation : explanations_)
    if (number != 0 && explanation.number == number)
      return give_text(explanation.error.what(), text, size);
  const bool has_text = number >= kFirstErrorNumber && data != nullptr;
  return give_text(has_text ? static_cast<const char*>(data) : fi_strerror(number), text, size);
}

}  // namespace keel::ofi

// fid_cq.
#pragma once

#include "ofi/attributes.h"
#include "ofi/waitable.h"

namespace keel::ofi {

// A base, so that it exists before the Waitable that refers to it.
struct QueueStorage {
  proto::CompletionQueue queue;
};

class CompletionQueue : public Object<CompletionQueue, fid_cq, FI_CLASS_CQ>,
                        public QueueStorage,
                        public Waitable {
 public:
  CompletionQueue(Domain& domain, const fi_cq_attr* attributes, void* context);

  int control(int command, void* argument) const { return describe_wait(command, argument); }
  bool may_sleep();

  ssize_t read(void* entries, size_t count, fi_addr_t* sources) noexcept;
  ssize_t wait_and_read(void* entries, size_t count, fi_addr_t* sources, const void* condition,
                        int timeout_ms);
  ssize_t read_error(fi_cq_err_entry& entry);
  const char* explain(int number, const void* data, char* text, size_t size);
  void signal();

 private:
  struct Explanation {
    int number = 0;
    Error error;
  };

  bool is_progress_due();
  // These two are for an empty queue with a sole worker, whose completions then go straight to the
  // caller. The caller has entered WorkerSet::gate, and they leave it.
  [[gnu::noinline]] ssize_t quick_or_full_poll_into(void* entries, size_t count) noexcept;
  [[gnu::noinline]] ssize_t poll_into(void* entries, size_t count) noexcept;
  [[gnu::noinline]] ssize_t poll_and_take(void* entries, size_t count, fi_addr_t* sources) noexcept;
  [[gnu::noinline]] void describe_failure(fi_cq_err_entry& entry);
  ssize_t take(std::byte* entries, size_t count, fi_addr_t* sources);
  [[gnu::noinline]] ssize_t take_any(std::byte* entries, size_t count, fi_addr_t* sources);
  bool take_signal(uint64_t signals_before);

  const size_t entry_size_;
  const bool has_threshold_;
  // Counted outside the lock, where a lost update does no harm.
  std::atomic<unsigned> reads_{0};
  // fi_cq_signal may come from any thread, even under FI_THREAD_DOMAIN, so it takes no lock and
  // has a descriptor of its own.
  std::atomic<uint64_t> signals_{0};
  std::atomic<bool> interrupted_{false};
  uint64_t signals_seen_ = 0;
  std::optional<EventFd> interruption_;
  // The texts of the latest errors, since err_data may be too short for them.
  Explanation explanations_[16];
  int errors_read_ = 0;
};

}  // namespace keel::ofi

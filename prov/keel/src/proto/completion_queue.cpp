#include "proto/completion_queue.h"

namespace keel::proto {
namespace {

// About 900 KiB.
constexpr size_t kLargestKept = 16384;

}  // namespace

bool CompletionQueue::resize(size_t size) noexcept {
  try {
    std::vector<Completion> other(size);
    for (size_t at = head_; at != head_ + size_; ++at) other[at & (size - 1)] = ring_[at & mask_];
    ring_.swap(other);
    mask_ = size - 1;
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

bool CompletionQueue::push_failure(const fi_cq_tagged_entry& entry, fi_addr_t source,
                                   Failure failure) noexcept {
  end_loan();
  const std::lock_guard guard(wakeup.lock);
  if (size() > mask_ && !resize(2 * ring_.size())) return false;
  try {
    failures_.push_back(std::move(failure));
  } catch (const std::bad_alloc&) {
    return false;
  }
  append({entry, source, Outcome::failed});
  return true;
}

Failure CompletionQueue::pop_failure() {
  KEEL_ASSERT(!empty() && front().outcome == Outcome::failed);
  drop(1);
  Failure failure = std::move(failures_.front());
  failures_.pop_front();
  return failure;
}

void CompletionQueue::trim() noexcept {
  const std::lock_guard guard(wakeup.lock);
  if (ring_.size() > kLargestKept && size() <= kLargestKept / 2) resize(kLargestKept);
}

}  // namespace keel::proto

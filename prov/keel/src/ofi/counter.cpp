#include "ofi/counter.h"

#include "base/log.h"

namespace keel::ofi {
namespace {

constexpr Counter::Field kSuccesses = &proto::Counter::successes;
constexpr Counter::Field kErrors = &proto::Counter::errors;

template <Counter::Field Which>
uint64_t read(fid_cntr* counter) {
  return Counter::of(counter).read(Which);
}

template <Counter::Field Which, bool Adds>
int change(fid_cntr* counter, uint64_t value) {
  return Counter::of(counter).change(Which, value, Adds);
}

fi_ops_cntr counter_table = {
    .size = sizeof(fi_ops_cntr),
    .read = read<kSuccesses>,
    .readerr = read<kErrors>,
    .add = change<kSuccesses, true>,
    .set = change<kSuccesses, false>,
    .wait =
        [](fid_cntr* counter, uint64_t threshold, int timeout_ms) {
          return guarded([&] { return Counter::of(counter).wait_for(threshold, timeout_ms); });
        },
    .adderr = change<kErrors, true>,
    .seterr = change<kErrors, false>,
};

}  // namespace

Counter::Counter(Domain& domain, const fi_cntr_attr* attributes, void* context)
    : Object(context),
      CounterStorage{proto::Counter(domain.resources.threaded)},
      Waitable(domain, enum_value(required(attributes, "fi_cntr_open: attr is null").wait_obj),
               counts.wakeup) {
  require(enum_value(attributes->events) == FI_CNTR_EVENTS_COMP, FI_ENOSYS,
          "fi_cntr_open: only completions are counted");
  require(attributes->flags == 0, FI_EBADFLAGS, "fi_cntr_open: unsupported flags");
  ops = &counter_table;
}

// A counter has no flags.
int Counter::control(int command, void* argument) const {
  if (command != FI_GETOPSFLAG && command != FI_SETOPSFLAG) return describe_wait(command, argument);
  uint64_t& flags = required(static_cast<uint64_t*>(argument), "fi_control: the argument is null");
  if (command == FI_GETOPSFLAG) flags = 0;
  return flags == 0 ? 0 : -FI_EBADFLAGS;
}

uint64_t Counter::read(Field field) noexcept {
  const bool worked = workers().progress();
  std::unique_lock lock(counts.wakeup.lock);
  const uint64_t value = counts.*field;
  const bool changed = std::exchange(seen(field), value) != value;
  if (field == kErrors) errors_seen_ = value;
  lock.unlock();
  // The caller may abort at once, and the progress thread may have deferred the cause's log line.
  if (changed && field == kErrors) log::write_deferred();
  pace(worked || changed);
  return value;
}

int Counter::change(Field field, uint64_t value, bool adds) {
  const std::lock_guard lock(counts.wakeup.lock);
  counts.*field = value + (adds ? counts.*field : 0);
  if (field == kErrors && !adds && value < errors_seen_) errors_seen_ = value;
  counts.wakeup.signal();
  return 0;
}

// An error that came just before the call also ends the wait, unless the application has seen it.
int Counter::wait_for(uint64_t threshold, int timeout_ms) {
  std::optional<uint64_t> errors_before;
  int result = -FI_ETIMEDOUT;
  wait(timeout_ms, OnSignal::go_on, [&] {
    if (!errors_before) errors_before = errors_seen_;
    if (counts.successes < threshold && counts.errors == *errors_before) return false;
    result = counts.successes >= threshold ? 0 : -FI_EAVAIL;
    if (result != 0) errors_seen_ = counts.errors;
    return true;
  });
  return result;
}

bool Counter::may_sleep() {
  return may_sleep_unless([this] {
    bool has_changed = false;
    for (const Field field : {kSuccesses, kErrors})
      has_changed |= std::exchange(seen(field), counts.*field) != counts.*field;
    return has_changed;
  });
}

}  // namespace keel::ofi

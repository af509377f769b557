// fid_cntr.
#pragma once

#include "ofi/waitable.h"

namespace keel::ofi {

// A base, so that it exists before the Waitable that refers to it.
struct CounterStorage {
  proto::Counter counts;
};

class Counter : public Object<Counter, fid_cntr, FI_CLASS_CNTR>,
                public CounterStorage,
                public Waitable {
 public:
  using Field = uint64_t proto::Counter::*;

  Counter(Domain& domain, const fi_cntr_attr* attributes, void* context);

  int control(int command, void* argument) const;
  bool may_sleep();

  uint64_t read(Field field) noexcept;
  int change(Field field, uint64_t value, bool adds);
  int wait_for(uint64_t threshold, int timeout_ms);

 private:
  uint64_t& seen(Field field) { return seen_[field == &proto::Counter::errors ? 1 : 0]; }

  // Each count as the application last read it, or was woken for it by fi_trywait.
  uint64_t seen_[2] = {};
  // The count of errors that the application knows of. Only a different count ends a wait.
  uint64_t errors_seen_ = 0;
};

}  // namespace keel::ofi

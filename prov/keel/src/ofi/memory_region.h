// fid_mr. Under FI_MR_ALLOCATED a device may pin a region. Otherwise a region is only a key, and
// its pages are pinned by the registration cache, which may unpin them.
#pragma once

#include "ofi/counter.h"

namespace keel::ofi {

extern fi_ops_mr registration_table;

class MemoryRegion : public Object<MemoryRegion, fid_mr, FI_CLASS_MR> {
 public:
  MemoryRegion(Domain& domain, const fi_mr_attr& attributes, uint64_t flags);
  ~MemoryRegion();

  int bind(struct fid* other, uint64_t flags);
  int control(int command, void* argument) const;

 private:
  void pin(bool wants_key);
  void enter_table(bool chooses_key);

  Use<Domain> domain_;
  memory::Region region_;
  std::optional<Use<Counter>> counter_;
};

}  // namespace keel::ofi

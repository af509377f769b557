// fid_av. Maps and tables are the same here: an fi_addr_t is an index.
#pragma once

#include "ofi/domain.h"

namespace keel::ofi {

class AddressVector : public Object<AddressVector, fid_av, FI_CLASS_AV> {
 public:
  AddressVector(Domain& domain, fi_av_attr* attributes, void* context);

  int bind(struct fid* other, uint64_t flags);

  Domain& domain() const { return *domain_; }
  // `address(i)` gives the i-th address, or throws. Returns how many were inserted.
  int insert(size_t count, const std::function<Address(size_t)>& address, fi_addr_t* indexes,
             uint64_t flags, void* context);
  int remove(const fi_addr_t* indexes, size_t count);
  int lookup(fi_addr_t index, void* bytes, size_t* size);

  core::AddressTable table;
  // The workers of the endpoints that are bound to this vector. The domain's mutex guards the list.
  std::vector<core::Worker*> workers;

 private:
  Use<Domain> domain_;
  std::optional<Use<EventQueue>> event_queue_;
};

}  // namespace keel::ofi

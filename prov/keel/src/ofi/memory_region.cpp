#include "ofi/memory_region.h"

#include <cstring>

#include "base/hash.h"
#include "memory/cache.h"
#include "ofi/attributes.h"

namespace keel::ofi {
namespace {

// Applications register ahead of time to keep that cost out of their transfers. But a job that
// may never leave its node should pin nothing, and small transfers are copied anyway.
void warm_cache(core::Resources& resources, Range range) {
  constexpr size_t kSmallestWorthPinning = 16 << 10;
  // A larger region is often mostly untouched, and pinning it would take all that memory.
  constexpr size_t kLargestWorthPinning = 16 << 20;
  memory::Cache* cache = resources.cache();
  if (cache == nullptr || range.size() < kSmallestWorthPinning ||
      range.size() > kLargestWorthPinning || range.start == 0)
    return;
  if (resources.settings.use_shm && !cache->has_started()) return;
  if (memory::Registration* registration = cache->acquire(range, memory::kLocalRead))
    cache->release(*registration);
}

int register_attributes(fid* domain, const fi_mr_attr* attributes, uint64_t flags,
                        fid_mr** region) {
  if (attributes == nullptr) return -FI_EINVAL;
  return open_object<MemoryRegion>(region, Domain::of(domain), *attributes, flags);
}

int register_vector(fid* domain, const iovec* parts, size_t count, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** region, void* context) {
  fi_mr_attr attributes{};
  attributes.mr_iov = parts;
  attributes.iov_count = count;
  attributes.access = access;
  attributes.offset = offset;
  attributes.requested_key = key;
  attributes.context = context;
  return register_attributes(domain, &attributes, flags, region);
}

int register_buffer(fid* domain, const void* data, size_t size, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** region, void* context) {
  const iovec part{const_cast<void*>(data), size};
  return register_vector(domain, &part, 1, access, offset, key, flags, region, context);
}

}  // namespace

fi_ops_mr registration_table = {sizeof(fi_ops_mr), register_buffer, register_vector,
                                register_attributes};

MemoryRegion::MemoryRegion(Domain& domain, const fi_mr_attr& attributes, uint64_t flags)
    : Object(attributes.context), domain_(domain) {
  // With some newer flags, mr_iov points at another type.
  require((flags & ~FI_RMA_EVENT) == 0, FI_EBADFLAGS, "fi_mr_reg: unsupported flags");
  require(attributes.iov_count == 1 && attributes.mr_iov != nullptr, FI_EINVAL,
          "fi_mr_reg: a region has exactly one iov");
  require(enum_value(attributes.iface) == FI_HMEM_SYSTEM, FI_ENOSYS,
          "fi_mr_reg: only host memory is supported");
  const Range range = Range::of(attributes.mr_iov->iov_base, attributes.mr_iov->iov_len);
  require(range.size() == attributes.mr_iov->iov_len, FI_EINVAL,
          "fi_mr_reg: the region runs past the end of memory");

  region_.key = attributes.requested_key;
  region_.start = range.start;
  region_.size = range.size();
  region_.remote_start = (domain.mr_mode & FI_MR_VIRT_ADDR) != 0 ? range.start : attributes.offset;
  region_.access = attributes.access & kRemoteAccess;
  region_.local_access = attributes.access & (FI_SEND | FI_RECV | FI_READ | FI_WRITE);
  region_.auth_key = auth_key_of(attributes.auth_key, attributes.auth_key_size);
  const bool chooses_key = (domain.mr_mode & FI_MR_PROV_KEY) != 0;
  region_.is_allocated = (domain.mr_mode & FI_MR_ALLOCATED) != 0;
  if (region_.is_allocated) {
    // A device neither counts accesses, nor tells the endpoints of a domain apart by auth_key.
    pin(domain.has_device_keys && region_.access != 0 && (flags & FI_RMA_EVENT) == 0 &&
        !region_.auth_key.present());
  } else {
    warm_cache(domain.resources, range);
  }
  try {
    enter_table(chooses_key);
  } catch (...) {
    domain.workers.unpin(region_);
    throw;
  }
  key = region_.access == 0 && chooses_key ? 0 : region_.key;
  mem_desc = region_.desc != memory::Desc::none ? reinterpret_cast<void*>(region_.desc) : this;
}

void MemoryRegion::pin(bool wants_key) {
  for (const auto& driver : domain_->resources.drivers)
    if (region_.desc == memory::Desc::none) driver->pin(region_, wants_key);
}

// A key is ignored without remote access, so such regions may share one.
void MemoryRegion::enter_table(bool chooses_key) {
  while (region_.access != 0) {
    // Random, so that the key of a closed region does not come back.
    if (chooses_key && !region_.has_device_key) region_.key = random_id() >> 1;
    if (domain_->resources.regions.add(region_)) return;
    require(chooses_key && !region_.has_device_key, FI_ENOKEY,
            "fi_mr_reg: the requested key is in use");
  }
}

MemoryRegion::~MemoryRegion() {
  const bool was_used = region_.access != 0 && domain_->resources.regions.remove(region_);
  domain_->workers.unpin(region_);
  if (was_used) domain_->workers.revoke(region_);
}

int MemoryRegion::control(int command, void* argument) const {
  if (command == FI_ENABLE) return 0;
  // A pinned region keeps the pages that it had. An unpinned one has nothing to refresh.
  if (command == FI_REFRESH) return region_.desc == memory::Desc::none ? 0 : -FI_ENOSYS;
  if (command != FI_GET_RAW_MR) return -FI_ENOSYS;
  const auto& call =
      required(static_cast<struct fi_mr_raw_attr*>(argument), "fi_mr_raw_attr: no call");
  require(call.flags == 0, FI_EBADFLAGS, "fi_mr_raw_attr: unsupported flags");
  size_t& size = required(call.key_size, "fi_mr_raw_attr: key_size is null");
  if (std::exchange(size, sizeof key) < sizeof key) return -FI_ETOOSMALL;
  std::memcpy(&required(call.raw_key, "fi_mr_raw_attr: raw_key is null"), &key, sizeof key);
  if (call.base_addr != nullptr) *call.base_addr = region_.remote_start;
  return 0;
}

int MemoryRegion::bind(struct fid* other, uint64_t flags) {
  // A region serves every endpoint of its domain already.
  if (required(other, "fi_mr_bind: the fid is null").fclass == FI_CLASS_EP) return 0;
  Counter& counter =
      required(Counter::cast(other), "fi_mr_bind: not a counter or endpoint of keel's");
  require(&counter.domain() == &*domain_, FI_EDOMAIN,
          "fi_mr_bind: the counter is of another domain");
  require(flags == FI_REMOTE_WRITE, FI_EBADFLAGS,
          "fi_mr_bind: only FI_REMOTE_WRITE can be counted");
  require(!counter_, FI_EINVAL, "fi_mr_bind: the region has a counter already");
  domain_->workers.subscribe(counter.workers());
  // Without FI_RMA_EVENT the region may have a device's key, and a device counts nothing. Once that
  // key fails, peers turn to the protocols, and no later region gets a key that could be the same.
  if (region_.has_device_key) {
    for (const auto& driver : domain_->resources.drivers) driver->stop_serving_alone();
    domain_->workers.unpin(region_, memory::Unpin::key_only);
  }
  counter_.emplace(counter);
  region_.write_counter.store(&counter.counts, std::memory_order_release);
  return 0;
}

}  // namespace keel::ofi

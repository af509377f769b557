#include "ofi/address_vector.h"

#include "ofi/attributes.h"
#include "ofi/waitable.h"

namespace keel::ofi {
namespace {

int insert(fid_av* handle, const void* bytes, size_t count, fi_addr_t* indexes, uint64_t flags,
           void* context) {
  return guarded([&] {
    require(bytes != nullptr || count == 0, FI_EINVAL, "fi_av_insert: addr is null");
    AddressVector& vector = AddressVector::of(handle);
    const uint32_t format = vector.domain().address_format;
    const auto address = [&](size_t i) {
      return decode_address(format,
                            static_cast<const std::byte*>(bytes) + i * address_size(format));
    };
    return vector.insert(count, address, indexes, flags, context);
  });
}

int insert_service(fid_av* handle, const char* node, const char* service, fi_addr_t* index,
                   uint64_t flags, void* context) {
  return guarded([&] {
    return AddressVector::of(handle).insert(
        1, [&](size_t) { return resolve_address(node, service, false); }, index, flags, context);
  });
}

const char* to_text(fid_av* handle, const void* bytes, char* text, size_t* size) {
  if (bytes == nullptr || size == nullptr) return nullptr;
  const int failure = guarded([&] {
    const std::string whole =
        decode_address(AddressVector::of(handle).domain().address_format, bytes).text_with_secret();
    give_text(whole.c_str(), text, *size);
    *size = whole.size() + 1;
    return 0;
  });
  return failure == 0 ? text : nullptr;
}

fi_ops_av make_table() noexcept {
  // Newer headers have more members, which their inline calls check for null.
  fi_ops_av table{};
  table.size = sizeof table;
  table.insert = insert;
  table.insertsvc = insert_service;
  table.insertsym = unsupported;
  table.remove = [](fid_av* vector, fi_addr_t* indexes, size_t count, uint64_t /*flags*/) {
    return guarded([&] { return AddressVector::of(vector).remove(indexes, count); });
  };
  table.lookup = [](fid_av* vector, fi_addr_t index, void* bytes, size_t* size) {
    return guarded([&] { return AddressVector::of(vector).lookup(index, bytes, size); });
  };
  table.straddr = to_text;
  table.av_set = unsupported;
  return table;
}

fi_ops_av vector_table = make_table();

}  // namespace

AddressVector::AddressVector(Domain& domain, const fi_av_attr* attributes, void* context)
    : Object(context), domain_(domain) {
  require(required(attributes, "fi_av_open: attr is null").name == nullptr, FI_ENOSYS,
          "fi_av_open: named address vectors are not supported");
  require((attributes->flags & ~FI_SYMMETRIC) == 0, FI_ENOSYS, "fi_av_open: unsupported flags");
  require(enum_value(attributes->type) <= FI_AV_TABLE, FI_EINVAL, "fi_av_open: unknown type");
  ops = &vector_table;
}

int AddressVector::insert(size_t count, const std::function<Address(size_t)>& address,
                          fi_addr_t* indexes, uint64_t flags, void* context) {
  require((flags & ~(FI_MORE | FI_SYNC_ERR)) == 0, FI_EBADFLAGS, "fi_av_insert: unsupported flags");
  int* outcomes = (flags & FI_SYNC_ERR) != 0 ? static_cast<int*>(context) : nullptr;
  int inserted = 0;
  for (size_t i = 0; i < count; ++i) {
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    const int failure = guarded([&] {
      const Address next = address(i);
      require(next.id != 0 || next.port != 0, FI_EADDRNOTAVAIL,
              "the address names neither an endpoint nor a service");
      // Or an index could be used again before every worker has forgotten it.
      const std::lock_guard lock(domain_->mutex);
      index = table.insert(next);
      return 0;
    });
    if (failure == 0) ++inserted;
    if (indexes != nullptr) indexes[i] = index;
    if (outcomes != nullptr) outcomes[i] = -failure;
  }
  return inserted;
}

int AddressVector::remove(const fi_addr_t* indexes, size_t count) {
  require(indexes != nullptr || count == 0, FI_EINVAL, "fi_av_remove: fi_addr is null");
  const std::lock_guard lock(domain_->mutex);
  for (size_t i = 0; i < count; ++i) {
    const Address address = table.remove(indexes[i]);
    for (core::Worker* worker : workers) {
      const std::lock_guard worker_lock(worker->lock);
      worker->peers().forget(indexes[i], address);
    }
  }
  return 0;
}

// Unlike fi_getname, it succeeds with a short buffer.
int AddressVector::lookup(fi_addr_t index, void* bytes, size_t* size) {
  encode_address(domain_->address_format, table.at(index), bytes,
                 required(size, "fi_av_lookup: addrlen is null"));
  return 0;
}

}  // namespace keel::ofi

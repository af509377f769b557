#include "ofi/address_vector.h"

#include <cstdlib>
#include <cstring>

#include "ofi/address_format.h"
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

// Counts on from the number that a name ends with, and keeps its width: host09, host10.
std::string nth_name(const char* first, size_t n) {
  const std::string_view name = first;
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  if (digits == name.size())
    throw Error(FI_EINVAL, format("fi_av_insertsym: \"%.200s\" does not end in a number", first));
  return format("%.*s%0*llu", static_cast<int>(digits), first,
                static_cast<int>(name.size() - digits),
                std::strtoull(first + digits, nullptr, 10) + n);
}

Address nth_node(uint32_t format, const char* node, const char* service, size_t n) {
  if (n == 0) return resolve_address(format, node, service, false);
  require(node != nullptr, FI_EINVAL, "fi_av_insertsym: node is null");
  Address address;
  try {
    address = resolve_address(format, node, service, true);
  } catch (const Error&) {
    return resolve_address(format, nth_name(node, n).c_str(), service, false);
  }
  for (auto byte = address.ip.bytes.rbegin(); n != 0 && byte != address.ip.bytes.rend(); n >>= 8) {
    n += *byte;
    *byte++ = static_cast<uint8_t>(n);
  }
  return Address::of_service(address.ip, address.port);
}

int insert_range(fid_av* handle, const char* node, size_t nodes, const char* service,
                 size_t services, fi_addr_t* indexes, uint64_t flags, void* context) {
  return guarded([&] {
    AddressVector& vector = AddressVector::of(handle);
    require(services <= UINT16_MAX && nodes <= INT_MAX / std::max<size_t>(services, 1), FI_EINVAL,
            "fi_av_insertsym: the range is absurd");
    // A host's name is looked up once, however many services it has.
    std::optional<std::pair<size_t, Address>> host;
    const auto address = [&](size_t i) {
      const size_t n = i / services;
      if (!host || host->first != n)
        host.emplace(n, nth_node(vector.domain().address_format, node, service, n));
      Address next = host->second;
      require(next.port + i % services <= UINT16_MAX, FI_EADDRNOTAVAIL,
              "fi_av_insertsym: the services run past 65535");
      next.port += static_cast<uint16_t>(i % services);
      return next;
    };
    return vector.insert(nodes * services, address, indexes, flags, context);
  });
}

// The caller prints what it gets back, so a bad address has a text too.
const char* to_text(fid_av* handle, const void* bytes, char* text, size_t* size) {
  if (bytes == nullptr || size == nullptr) return nullptr;
  const auto give = [&](const char* whole) {
    give_text(whole, text, std::exchange(*size, std::strlen(whole) + 1));
    return 0;
  };
  const uint32_t format = AddressVector::of(handle).domain().address_format;
  if (guarded([&] { return give(text_of_address(format, bytes).c_str()); }) != 0)
    give("(not an address)");
  return text;
}

fi_ops_av make_table() noexcept {
  // Newer headers have more members, which their inline calls check for null.
  fi_ops_av table{};
  table.size = sizeof table;
  table.insert = insert;
  table.insertsvc = [](fid_av* vector, const char* node, const char* service, auto... rest) {
    return insert_range(vector, node, 1, service, 1, rest...);
  };
  table.insertsym = insert_range;
  table.remove = [](fid_av* vector, fi_addr_t* indexes, size_t count, uint64_t flags) {
    if (flags != 0) return -FI_EBADFLAGS;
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

AddressVector::AddressVector(Domain& domain, fi_av_attr* attributes, void* context)
    : Object(context), domain_(domain) {
  require(required(attributes, "fi_av_open: attr is null").name == nullptr, FI_ENOSYS,
          "fi_av_open: named address vectors are not supported");
  require((attributes->flags & ~FI_SYMMETRIC) == 0, FI_ENOSYS, "fi_av_open: unsupported flags");
  require(enum_value(attributes->type) <= FI_AV_TABLE, FI_EINVAL, "fi_av_open: unknown type");
  if (enum_value(attributes->type) == FI_AV_UNSPEC) attributes->type = FI_AV_TABLE;
  ops = &vector_table;
}

// Inserts are synchronous, so the event queue gets no event.
int AddressVector::bind(struct fid* other, uint64_t flags) {
  require(flags == 0, FI_EBADFLAGS, "fi_av_bind: unsupported flags");
  event_queue_.emplace(
      required(EventQueue::cast(other), "fi_av_bind: not an event queue of keel's"));
  return 0;
}

int AddressVector::insert(size_t count, const std::function<Address(size_t)>& address,
                          fi_addr_t* indexes, uint64_t flags, void* context) {
  // FI_FIREWALL_ADDR, of libfabric 2.x. Such a peer connects to us, and its link serves both ways.
  constexpr uint64_t kFirewallAddress = uint64_t{1} << 42;
  if (indexes != nullptr) std::fill_n(indexes, count, FI_ADDR_NOTAVAIL);
  require((flags & ~(FI_MORE | FI_SYNC_ERR | kFirewallAddress)) == 0, FI_EBADFLAGS,
          "fi_av_insert: unsupported flags");
  int* outcomes = (flags & FI_SYNC_ERR) != 0 ? static_cast<int*>(context) : nullptr;
  int inserted = 0;
  for (size_t i = 0; i < count; ++i) {
    fi_addr_t index = FI_ADDR_NOTAVAIL;
    const int failure = guarded([&] {
      const Address next = address(i);
      require(next.id != 0 || next.port != 0, FI_EADDRNOTAVAIL,
              "the address names neither an endpoint nor a service");
      // Without the mutex, an index could be reused while `remove` is still telling the workers.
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
  const auto visiting = domain_->visit();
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

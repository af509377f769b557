#include "ofi/attributes.h"

#include <algorithm>
#include <cstring>

namespace keel::ofi {

size_t address_size(uint32_t format) {
  return format == FI_FORMAT_UNSPEC ? sizeof(Address::Bytes) : sizeof(sockaddr_in);
}

Address decode_address(uint32_t format, const void* bytes) {
  if (format == FI_FORMAT_UNSPEC) return Address::from_bytes(bytes);
  sockaddr_in socket_address;
  std::memcpy(&socket_address, bytes, sizeof socket_address);
  if (socket_address.sin_family != AF_INET)
    throw Error(FI_EINVAL, "the address is not a sockaddr_in");
  return Address::of_service(Ip::of(reinterpret_cast<const sockaddr&>(socket_address)),
                             ntohs(socket_address.sin_port));
}

int encode_address(uint32_t format, const Address& address, void* bytes, size_t& size) {
  const size_t room = bytes != nullptr ? size : 0;
  size = address_size(format);
  const sockaddr_storage socket_address = address.ip.with_port(address.port);
  if (format != FI_FORMAT_UNSPEC && socket_address.ss_family != AF_INET)
    throw Error(FI_EADDRNOTAVAIL,
                "FI_SOCKADDR_IN cannot hold the IPv6 address " + address.ip.text());
  const Address::Bytes own = address.to_bytes();
  const void* encoded =
      format == FI_FORMAT_UNSPEC ? static_cast<const void*>(own.data()) : &socket_address;
  if (room != 0) std::memcpy(bytes, encoded, std::min(room, size));
  return room < size ? -FI_ETOOSMALL : 0;
}

Address source_address(uint32_t format, const fi_info& info) {
  if (info.src_addr == nullptr) return {};
  if (info.src_addrlen < address_size(format))
    throw Error(FI_EINVAL, "src_addrlen is too short for the address format");
  return decode_address(format, info.src_addr);
}

Address resolve_address(const char* node, const char* service, bool numeric_only) {
  if (node != nullptr && std::strstr(node, "://") != nullptr) return Address::from_text(node);
  return Address::of_service(node != nullptr ? Ip::resolve(node, numeric_only) : Ip(),
                             service != nullptr ? resolve_port(service) : 0);
}

}  // namespace keel::ofi

#include "ofi/address_format.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

namespace keel::ofi {
namespace {

sockaddr_in6 as_ipv6(const Address& address) {
  sockaddr_in6 socket_address{AF_INET6, htons(address.port), 0, {}, 0};
  if (!address.ip.is_unspecified()) socket_address.sin6_addr = std::bit_cast<in6_addr>(address.ip);
  return socket_address;
}

// HOST:PORT or [HOST]:PORT, either of which may be left out, and then perhaps a path or a query.
Address parse_socket_address(uint32_t format, std::string_view text, bool numeric_only) {
  text = text.substr(0, text.find_first_of("/?"));
  const bool has_brackets = text.starts_with('[');
  const size_t host_end = std::min(text.find(has_brackets ? ']' : ':'), text.size());
  const std::string host(has_brackets ? text.substr(1, host_end - 1) : text.substr(0, host_end));
  const std::string_view rest = text.substr(std::min(host_end + has_brackets, text.size()));
  if ((has_brackets && host_end == text.size()) || (!rest.empty() && rest.front() != ':'))
    throw Error(FI_EINVAL, "\"" + std::string(text) + "\" is neither HOST:PORT nor [HOST]:PORT");
  return resolve_address(format, host.empty() ? nullptr : host.c_str(),
                         rest.size() > 1 ? std::string(rest.substr(1)).c_str() : nullptr,
                         numeric_only);
}

}  // namespace

int family_of(uint32_t format) {
  return format == FI_FORMAT_UNSPEC ? AF_UNSPEC : format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
}

size_t address_size(uint32_t format) {
  return format == FI_FORMAT_UNSPEC  ? sizeof(Address::Bytes)
         : format == FI_SOCKADDR_IN6 ? sizeof(sockaddr_in6)
                                     : sizeof(sockaddr_in);
}

Address decode_address(uint32_t format, const void* bytes) {
  if (format == FI_FORMAT_UNSPEC) return Address::from_bytes(bytes);
  // Both families keep the port in one place.
  sockaddr_in6 socket_address{};
  std::memcpy(&socket_address, bytes, sizeof socket_address.sin6_family);
  if (socket_address.sin6_family != family_of(format))
    throw Error(FI_EINVAL, format == FI_SOCKADDR_IN6 ? "the address is not a sockaddr_in6"
                                                     : "the address is not a sockaddr_in");
  std::memcpy(&socket_address, bytes, address_size(format));
  return Address::of_service(Ip::of(reinterpret_cast<const sockaddr&>(socket_address)),
                             ntohs(socket_address.sin6_port));
}

Address decode_address(uint32_t format, const void* bytes, size_t size) {
  if (bytes == nullptr || size < address_size(format))
    throw Error(FI_EINVAL, "the address is too short for its format");
  return decode_address(format, bytes);
}

int encode_address(uint32_t format, const Address& address, void* bytes, size_t& size) {
  const size_t room = bytes != nullptr ? size : 0;
  size = address_size(format);
  const auto give = [&](const auto& encoded) {
    if (room != 0) std::memcpy(bytes, &encoded, std::min(room, size));
    return room < size ? -FI_ETOOSMALL : 0;
  };
  if (format == FI_FORMAT_UNSPEC) return give(address.to_bytes());
  if (format == FI_SOCKADDR_IN6) return give(as_ipv6(address));
  const sockaddr_storage socket_address = address.ip.with_port(address.port);
  if (socket_address.ss_family != AF_INET)
    throw Error(FI_EADDRNOTAVAIL,
                "FI_SOCKADDR_IN cannot hold the IPv6 address " + address.ip.text());
  return give(socket_address);
}

std::string text_of_address(uint32_t format, const void* bytes) {
  const Address address = decode_address(format, bytes);
  if (format == FI_FORMAT_UNSPEC) return address.text_with_secret();
  if (format != FI_SOCKADDR_IN6)
    return keel::format("fi_sockaddr_in://%s:%u", address.ip.text().c_str(), address.port);
  char host[INET6_ADDRSTRLEN];
  inet_ntop(AF_INET6, address.ip.bytes.data(), host, sizeof host);
  return keel::format("fi_sockaddr_in6://[%s]:%u", host, address.port);
}

Address source_address(uint32_t format, const fi_info& info) {
  return info.src_addr != nullptr ? decode_address(format, info.src_addr, info.src_addrlen)
                                  : Address();
}

Address resolve_address(uint32_t format, const char* node, const char* service, bool numeric_only) {
  const std::string_view text = node != nullptr ? node : "";
  for (const std::string_view scheme :
       {"fi_sockaddr://", "fi_sockaddr_in://", "fi_sockaddr_in6://"})
    if (text.starts_with(scheme))
      return parse_socket_address(format, text.substr(scheme.size()), numeric_only);
  if (text.find("://") != std::string_view::npos) return Address::from_text(text);
  const int preferred = format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
  return Address::of_service(node != nullptr ? Ip::resolve(node, numeric_only, preferred) : Ip(),
                             service != nullptr ? resolve_port(service) : 0);
}

}  // namespace keel::ofi

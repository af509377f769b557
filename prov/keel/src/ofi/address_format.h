// Addresses as the application holds them. They are keel's own, unless it asks for FI_SOCKADDR_IN
// or FI_SOCKADDR_IN6, which makes every endpoint a service.
#pragma once

#include <rdma/fabric.h>

#include "base/address.h"

namespace keel::ofi {

// AF_UNSPEC for keel's own format.
int family_of(uint32_t format);
size_t address_size(uint32_t format);
// Each function that takes bytes throws an Error that says what is wrong with them.
Address decode_address(uint32_t format, const void* bytes);
// Checks the size too.
Address decode_address(uint32_t format, const void* bytes, size_t size);
// Follows fi_getname: sets the size, and returns -FI_ETOOSMALL if the buffer is shorter.
int encode_address(uint32_t format, const Address& address, void* bytes, size_t& size);
// For fi_av_straddr.
std::string text_of_address(uint32_t format, const void* bytes);
// The source address in an fi_info, or an empty one.
Address source_address(uint32_t format, const fi_info& info);
// Takes a host name and a service, or the text of an address alone. Throws.
Address resolve_address(uint32_t format, const char* node, const char* service, bool numeric_only);

}  // namespace keel::ofi

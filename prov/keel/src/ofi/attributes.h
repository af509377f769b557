// What keel offers.
#pragma once

#include <rdma/fabric.h>

#include <climits>

#include "base/address.h"

namespace keel::ofi {

constexpr uint64_t kRemoteAccess = FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t kPrimaryCaps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
constexpr uint64_t kMessageModifiers = FI_SEND | FI_RECV;
constexpr uint64_t kRmaModifiers = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t kDomainCaps = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t kTransmitCaps = kPrimaryCaps | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
constexpr uint64_t kReceiveCaps = kPrimaryCaps | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE |
                                  FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT;
constexpr uint64_t kCaps = kTransmitCaps | kReceiveCaps | kDomainCaps;

// A capability with no modifier has them all.
constexpr uint64_t with_implied_modifiers(uint64_t caps) {
  if ((caps & (FI_MSG | FI_TAGGED)) != 0 && (caps & kMessageModifiers) == 0)
    caps |= kMessageModifiers;
  if ((caps & (FI_RMA | FI_ATOMIC)) != 0 && (caps & kRmaModifiers) == 0) caps |= kRmaModifiers;
  return caps;
}

// kFreeOrders always hold. The rest of kOrders hold when asked for, at the cost of one large RMA at
// a time.
constexpr uint64_t kFreeOrders = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                                 FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
constexpr uint64_t kOrders = kFreeOrders | FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_RAS |
                             FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_WAS | FI_ORDER_SAR |
                             FI_ORDER_SAW | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR |
                             FI_ORDER_RMA_WAW;

constexpr uint64_t kCompletionLevels =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
constexpr uint64_t kTransmitOpFlags = FI_COMPLETION | FI_INJECT | kCompletionLevels;
constexpr uint64_t kReceiveOpFlags = FI_COMPLETION | FI_MULTI_RECV;

// FI_MR_BASIC and FI_MR_SCALABLE. Programs still ask for them, though newer headers deprecate them.
constexpr int kBasicMrMode = 1;
constexpr int kScalableMrMode = 2;
constexpr int kDeviceMrMode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED;

constexpr size_t kLargestMessage = SSIZE_MAX;
constexpr size_t kDefaultQueueSize = 1024;
constexpr size_t kLargestQueueSize = 1 << 20;
constexpr size_t kLargestAuthKey = 256;
constexpr size_t kLargestErrorText = 512;

// Throws for a key that is too long, which FI_AV_AUTH_KEY is.
AuthKey auth_key_of(const uint8_t* key, size_t size);

}  // namespace keel::ofi

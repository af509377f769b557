#include "transport/verbs/slab.h"

#include "memory/memlock.h"
#include "transport/verbs/device.h"

namespace keel::verbs {

Slab::Slab(Device& device, size_t stride, size_t count, size_t fewest) : stride_(stride) {
  for (count_ = std::max(count, fewest);; count_ = std::max(count_ / 2, fewest)) {
    memory_ = Mapping::anonymous(count_ * stride);
    region_.reset(device.register_relaxed(Range::of(memory_.as<void>(), count_ * stride),
                                          IBV_ACCESS_LOCAL_WRITE));
    if (region_) return;
    // A limit of 0 gives EPERM.
    if (errno != ENOMEM && errno != EPERM) throw system_error("register message buffers");
    if (count_ == fewest)
      throw Error(FI_ENOMEM,
                  format("the memlock limit is %zu bytes and verbs needs %zu more for its buffers; "
                         "raise it with ulimit -l, or --ulimit memlock=-1 for a container",
                         memory::memlock_limit(), (kFewestToReceive + kFewestToSend) * stride));
  }
}

}  // namespace keel::verbs

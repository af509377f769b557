#include "ofi/fabric.h"

#include "base/per_process.h"
#include "ofi/completion_queue.h"
#include "ofi/counter.h"
#include "ofi/event_queue.h"

namespace keel::ofi {
namespace {

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  return open_object<Domain>(domain, Fabric::of(fabric), info, context);
}

bool may_sleep_on(fid* object) {
  if (CompletionQueue* queue = CompletionQueue::cast(object)) return queue->may_sleep();
  if (Counter* counter = Counter::cast(object)) return counter->may_sleep();
  return required(EventQueue::cast(object), "fi_trywait: not a queue or counter of keel's").empty();
}

int try_wait(fid_fabric* /*fabric*/, fid** objects, int count) {
  return guarded([&] {
    require(objects != nullptr || count <= 0, FI_EINVAL, "fi_trywait: the list is null");
    for (int i = 0; i < count; ++i)
      if (!may_sleep_on(objects[i])) return -FI_EAGAIN;
    return 0;
  });
}

fi_ops_fabric fabric_table = {
    .size = sizeof(fi_ops_fabric),
    .domain = open_domain,
    .passive_ep = unsupported,
    .eq_open =
        [](fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** queue, void* context) {
          return open_object<EventQueue>(queue, Fabric::of(fabric), attributes, context);
        },
    .wait_open = unsupported,
    .trywait = try_wait,
    .domain2 =
        [](fid_fabric* fabric, fi_info* info, fid_domain** domain, uint64_t flags, void* context) {
          return flags != 0 ? -FI_EBADFLAGS : open_domain(fabric, info, domain, context);
        },
};

}  // namespace

Fabric::Fabric(void* context) : Object(context) {
  ops = &fabric_table;
  Instances<Fabric>::add(*this);
}

Fabric::~Fabric() { Instances<Fabric>::remove(*this); }

Fabric* Fabric::find(const fid_fabric* wanted) {
  return Instances<Fabric>::with_all([&](const auto& all) -> Fabric* {
    for (Fabric* each : all)
      if (wanted == nullptr || wanted == each) return each;
    return nullptr;
  });
}

}  // namespace keel::ofi

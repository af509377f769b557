// Arbitrary packets, fed to an endpoint that has operations of every kind under way. Nothing may
// crash or leave its buffer, and every operation must complete exactly once.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <deque>

#include "core/worker.h"
#include "transport/shm/driver.h"

using namespace keel;
using namespace keel::proto;

namespace {

class Target {
 public:
  Target() : worker_(configured(resources_), {Address::of_new_endpoint(), {}, {}, {1024, false}}) {
    worker_.peers().bind(addresses_);
    protocols().completions.transmit_queue = protocols().completions.receive_queue = &queue_;
    peer_ = &worker_.peers().at(addresses_.insert(worker_.address()));
    worker_.connect(*peer_);
    const IoList memory = buffer(40000);
    region_.key = 1;
    region_.start = reinterpret_cast<uintptr_t>(memory.front());
    region_.size = memory.size();
    region_.access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    resources_.regions.add(region_);
  }

  void step(FuzzedDataProvider& input) {
    constexpr size_t kSizes[] = {0, 8, 100, 20000, 40000};
    const size_t size = input.PickValueInArray(kSizes);
    const auto tag = input.ConsumeIntegralInRange<uint64_t>(0, 2);
    switch (input.ConsumeIntegralInRange(0, 5)) {
      case 0:
        return protocols().rx.post(
            {buffer(size), tag, 0, peer_, context(), FI_TAGGED | FI_COMPLETION});
      case 1:
        return void(
            worker_.send(0, {buffer(size), tag, 0, context(),
                             FI_TAGGED | FI_COMPLETION | (tag == 0 ? FI_DELIVERY_COMPLETE : 0)}));
      case 2:
        return access(size, tag == 0);
      case 3:
        return void(worker_.progress());
      default:
        return forge(input);
    }
  }

  void finish() {
    for (int i = 0; i < 8; ++i) worker_.progress();
    // Forged packets may have released the link in good order.
    while (!peer_->failure) {
      worker_.connect(*peer_);
      peer_->link->abort({FI_ECANCELED, "the end"});
      worker_.progress();
    }
    const auto count = [](size_t, const Completion& completion) {
      if (void* completed = completion.entry.op_context) ++*static_cast<int*>(completed);
    };
    for (queue_.pop_successes(SIZE_MAX, count); !queue_.empty();
         queue_.pop_successes(SIZE_MAX, count)) {
      count(0, queue_.front());
      queue_.pop_failure();
    }
    if (!worker_.close_step() ||
        std::ranges::any_of(completions_, [](int each) { return each != 1; }))
      std::abort();
  }

 private:
  static core::Resources& configured(core::Resources& resources) {
    resources.settings.use_shm = false;
    resources.settings.single_copy = SingleCopy::off;
    resources.drivers.push_back(shm::open_driver({resources.settings, {}}));
    return resources;
  }

  Protocols& protocols() { return worker_.protocols(); }
  void* context() { return &completions_.emplace_back(0); }
  IoList buffer(size_t size) { return {buffers_.emplace_back(size).data(), size}; }

  void access(size_t size, bool writes) {
    Request& request =
        protocols().tx.prepare_rma(*peer_, writes ? Kind::write : Kind::read, context(),
                                   FI_COMPLETION, FI_RMA | (writes ? FI_WRITE : FI_READ), 0);
    (writes ? request.data : request.rma().result) = buffer(size);
    request.header.length = 1;
    request.rma().ranges[0] = {0, size, region_.key};
    worker_.submit(request);
  }

  // Fields are mostly small numbers or live ids, which random bytes would never hit.
  static uint64_t field(FuzzedDataProvider& input) {
    const auto small = input.ConsumeIntegral<uint8_t>();
    const uint64_t choices[] = {small, small * uint64_t{2500}, uint64_t{1} << 32 | small % 4,
                                ~uint64_t{small}};
    return input.PickValueInArray(choices);
  }

  void forge(FuzzedDataProvider& input) {
    const PacketHeader header{
        input.ConsumeIntegralInRange<uint8_t>(0, static_cast<uint8_t>(Kind::resume) + 1),
        input.ConsumeIntegral<uint8_t>(),
        {input.ConsumeIntegralInRange<uint8_t>(0, 17),
         input.ConsumeIntegralInRange<uint8_t>(0, 20)},
        static_cast<uint32_t>(field(input)),
        field(input),
        field(input)};
    std::vector<uint64_t> words(input.ConsumeIntegralInRange<size_t>(0, 12));
    for (uint64_t& word : words) word = field(input);
    const size_t size = input.ConsumeBool()
                            ? 8 * words.size()
                            : input.ConsumeIntegralInRange<size_t>(0, shm::kPacketLimit);
    words.resize(size / 8 + 1);
    if (peer_->link != nullptr) peer_->try_send(header, {words.data(), size}, {0, size});
  }

  std::deque<std::vector<std::byte>> buffers_;
  std::deque<int> completions_;
  memory::Region region_;
  core::AddressTable addresses_;
  CompletionQueue queue_{false};
  core::Resources resources_{false};
  core::Worker worker_;
  core::PeerEntry* peer_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Target target;
  for (int steps = 0; steps < 64 && input.remaining_bytes() != 0; ++steps) target.step(input);
  target.finish();
  return 0;
}

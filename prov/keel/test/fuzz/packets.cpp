// Arbitrary packets, fed to an endpoint that has operations of every kind under way. Nothing may
// crash or leave its buffer, and every operation must complete exactly once.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <deque>

#include "proto/engine.h"

using namespace keel;
using namespace keel::proto;

namespace {

class Target {
 public:
  Target() : engine_(configured(resources_), {{}, {}, 1024, false}) {
    protocols().peers.bind(addresses_);
    protocols().reporter.transmit_queue = protocols().reporter.receive_queue = &queue_;
    peer_ = &protocols().peers.at(addresses_.insert(engine_.address()));
    engine_.connect(*peer_);
    const IoList memory = buffer(40000);
    region_ = {1,
               reinterpret_cast<uintptr_t>(memory.front()),
               memory.size(),
               0,
               FI_REMOTE_READ | FI_REMOTE_WRITE,
               nullptr};
    resources_.regions.add(region_);
  }

  void step(FuzzedDataProvider& input) {
    constexpr size_t kSizes[] = {0, 8, 100, 20000, 40000};
    const size_t size = input.PickValueInArray(kSizes);
    const auto tag = input.ConsumeIntegralInRange<uint64_t>(0, 2);
    switch (input.ConsumeIntegralInRange(0, 5)) {
      case 0:
        return protocols().inbox.post(
            {buffer(size), tag, 0, peer_, context(), FI_TAGGED | FI_COMPLETION});
      case 1:
        return void(
            engine_.send(0, {buffer(size), tag, 0, context(),
                             FI_TAGGED | FI_COMPLETION | (tag == 0 ? FI_DELIVERY_COMPLETE : 0)}));
      case 2:
        return access(size, tag == 0);
      case 3:
        return void(engine_.progress());
      default:
        return forge(input);
    }
  }

  void finish() {
    for (int i = 0; i < 8; ++i) engine_.progress();
    if (peer_->channel) peer_->channel.abort({FI_ECANCELED, "the end"});
    engine_.progress();
    for (; !queue_.empty(); queue_.pop())
      if (void* completed = queue_.front().entry.op_context) ++*static_cast<int*>(completed);
    for (const int count : completions_)
      if (count != 1) std::abort();
  }

 private:
  static Resources& configured(Resources& resources) {
    resources.settings.use_shm = false;
    resources.settings.single_copy = SingleCopy::off;
    return resources;
  }

  Protocols& protocols() { return engine_.protocols(); }
  void* context() { return &completions_.emplace_back(0); }
  IoList buffer(size_t size) { return {buffers_.emplace_back(size).data(), size}; }

  void access(size_t size, bool writes) {
    Operation& operation =
        protocols().outbox.prepare(writes ? Kind::write : Kind::read, context(), FI_COMPLETION,
                                   FI_RMA | (writes ? FI_WRITE : FI_READ), 0);
    (writes ? operation.data : operation.result) = buffer(size);
    operation.header.length = 1;
    operation.ranges[0] = {0, size, region_.key};
    engine_.submit(*peer_, operation);
  }

  // Fields are mostly small numbers or live ids, which random bytes would never hit.
  static uint64_t field(FuzzedDataProvider& input) {
    const auto small = input.ConsumeIntegral<uint8_t>();
    const uint64_t choices[] = {small, small * uint64_t{2500}, uint64_t{1} << 32 | small % 4,
                                ~uint64_t{small}};
    return input.PickValueInArray(choices);
  }

  void forge(FuzzedDataProvider& input) {
    const PacketHeader header{input.ConsumeIntegralInRange<uint8_t>(0, 18),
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
    std::byte* payload = peer_->channel ? peer_->channel.reserve(size) : nullptr;
    if (payload == nullptr) return;
    std::memcpy(payload, words.data(), size);
    peer_->channel.commit(header, size);
  }

  std::deque<std::vector<std::byte>> buffers_;
  std::deque<int> completions_;
  memory::Region region_;
  AddressTable addresses_;
  CompletionQueue queue_;
  Resources resources_;
  Engine engine_;
  Peer* peer_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Target target;
  for (int steps = 0; steps < 64 && input.remaining_bytes() != 0; ++steps) target.step(input);
  target.finish();
  return 0;
}

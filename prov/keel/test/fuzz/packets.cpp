// Arbitrary packets and TCP frames, fed to an endpoint that has operations of every kind under way.
// Nothing may crash or leave its buffer, and every operation must complete exactly once.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <deque>

#include "core/worker.h"
#include "transport/shm/driver.h"
#include "transport/tcp/driver.h"
#include "transport/tcp/frame.h"
#include "transport/tcp/handshake_socket.h"

using namespace keel;
using namespace keel::proto;

namespace {

// A peer that has the endpoint's address, and after the handshake writes whatever it likes.
class RoguePeer final : public tcp::Socket::Handler {
 public:
  // It listens and never answers, so that a link which ends is no sign of its death.
  explicit RoguePeer(core::Worker& worker)
      : worker_(worker),
        listener_(sockets_, tcp::Socket::listen(worker.address().ip, 0, false), *this) {
    address.flags = Address::kTcp;
    address.ip = worker.address().ip;
    address.port = listener_.own_port();
  }

  // Replaces its connection. The worker may refuse the new one.
  void connect() {
    connection_.reset();
    for (int i = 0; i < 2; ++i) worker_.progress();
    connection_.emplace(tcp::Handshake(address, key_, worker_.address()));
    connection_->socket = std::make_unique<tcp::Socket>(
        sockets_, tcp::Socket::connect(address.ip, worker_.address().port, kSecond), *this);
    connection_->socket->reset_on_close();
    while (!connection_->socket->has_connected()) continue;
    std::optional<Refusal> refusal = Refusal::none;
    for (int turn = 0; turn < 2 && refusal == Refusal::none; ++turn) {
      connection_->send_greeting();
      // This has the worker look at its descriptors now, and not at its next tick.
      while (!(refusal = connection_->process_greeting()))
        worker_.transports().back().transport->handle_events();
    }
  }

  void write(tcp::Frame frame, void* payload, size_t size) const {
    iovec pieces[] = {{&frame, sizeof frame}, {payload, size}};
    if (connection_) connection_->socket->send(pieces);
  }
  unsigned on_ready(uint32_t /*events*/) noexcept override { return 0; }

  Address address = Address::of_new_endpoint();

 private:
  core::Worker& worker_;
  const AuthKey key_;
  tcp::SocketSet sockets_;
  tcp::Socket listener_;
  std::optional<tcp::HandshakeSocket> connection_;
};

class Target {
 public:
  Target(bool over_tcp, FuzzedDataProvider& input)
      : worker_(configured(resources_, over_tcp),
                {Address::of_new_endpoint(), {}, {}, {1024, false}}) {
    worker_.peers().bind(addresses_);
    protocols().completions.transmit_queue = protocols().completions.receive_queue = &queue_;
    if (over_tcp) rogue_.emplace(worker_);
    peer_ = &worker_.peers().at(addresses_.insert(rogue_ ? rogue_->address : worker_.address()));
    rogue_ ? connect_anew(input) : worker_.connect(*peer_);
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
    switch (input.ConsumeIntegralInRange(0, 6)) {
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
      case 4:
        return rogue_ && connections_++ < 2 ? connect_anew(input) : forge(input);
      default:
        return forge(input);
    }
  }

  void finish() {
    for (int i = 0; i < 8; ++i) worker_.progress();
    // Forged packets may have released the link in good order.
    while (!peer_->failure) {
      worker_.connect(*peer_);
      const Error end(FI_ECANCELED, "the end");
      if (peer_->link != nullptr) {
        peer_->link->abort(end);
      } else if (!peer_->failure) {
        peer_->owner->lose(*peer_, end, Fate::failed);
      }
      worker_.progress();
    }
    // After a goodbye, receives that name the peer just stay unmatched.
    if (rogue_ && peer_->fate == Fate::closed)
      protocols().rx.fail_receives_from(*peer_, peer_->failure);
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
  static core::Resources& configured(core::Resources& resources, bool over_tcp) {
    resources.settings.use_shm = false;
    resources.settings.single_copy = SingleCopy::off;
    resources.drivers.push_back(shm::open_driver({resources.settings, {}}));
    if (!over_tcp) return resources;
    resources.settings.eager_limit = 10000;
    resources.settings.stripe_unit = 16;
    resources.drivers.push_back(tcp::open_driver(
        {resources.settings, Address::of_service(Ip::resolve("127.0.0.1", true), 0)}, false));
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

  // Its hello is true, but for the fields that the input changes.
  void connect_anew(FuzzedDataProvider& input) {
    rogue_->connect();
    association::Hello hello{7, peer_->has_begun() ? peer_->own_id : 0,
                             peer_->replay.acknowledged(), peer_->delivered, tcp::kPacketLimit};
    hello.generation = 1;
    for (uint64_t* count : {&hello.id, &hello.known_id, &hello.delivered, &hello.sent})
      if (input.ConsumeIntegralInRange(0, 7) == 7)
        *count = input.ConsumeBool() ? *count + input.ConsumeIntegral<int8_t>() : field(input);
    for (int bytes = input.ConsumeIntegralInRange(0, 3); bytes != 0; --bytes)
      std::as_writable_bytes(
          std::span(&hello, 1))[input.ConsumeIntegralInRange<size_t>(0, sizeof hello - 1)] =
          std::byte{input.ConsumeIntegral<uint8_t>()};
    rogue_->write(
        {tcp::FrameType::packet, 0, 0, sizeof hello, {control_header(association::Control::hello)}},
        &hello, sizeof hello);
    worker_.progress();
    // As if it were on another host. Its rails never come up, since it accepts nothing.
    if (peer_->link != nullptr) peer_->link->caps.may_gain_by_streams = true;
  }

  static uint8_t kind(FuzzedDataProvider& input) {
    constexpr auto kOwnKinds = static_cast<uint8_t>(Kind::read_rts) + 1;
    const auto choice = input.ConsumeIntegralInRange<uint8_t>(0, kOwnKinds + 8);
    return choice <= kOwnKinds
               ? choice
               : static_cast<uint8_t>(association::Control::hello) + choice - kOwnKinds - 1;
  }

  void forge(FuzzedDataProvider& input) {
    const PacketHeader header{kind(input),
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
    if (rogue_) return rogue_->write(frame_around(header, size, input), words.data(), size);
    if (peer_->link != nullptr) peer_->try_send(header, {words.data(), size}, {0, size});
  }

  static tcp::Frame frame_around(const PacketHeader& header, size_t size,
                                 FuzzedDataProvider& input) {
    const auto type = static_cast<tcp::FrameType>(input.ConsumeIntegralInRange(0, 16));
    const bool is_packet = type == tcp::FrameType::packet || type > tcp::FrameType::goodbye;
    const bool is_honest = input.ConsumeIntegralInRange(0, 7) != 7;
    tcp::Frame frame = tcp::Frame::of(is_packet ? tcp::FrameType::packet : type,
                                      {field(input), field(input), size != 0 ? size : field(input)},
                                      is_honest ? size : field(input));
    frame.flags = input.ConsumeIntegralInRange<uint8_t>(0, 7);
    if (is_packet) frame.header = header;
    return frame;
  }

  std::deque<std::vector<std::byte>> buffers_;
  std::deque<int> completions_;
  memory::Region region_;
  core::AddressTable addresses_;
  CompletionQueue queue_{false};
  core::Resources resources_{false};
  core::Worker worker_;
  std::optional<RoguePeer> rogue_;
  core::PeerEntry* peer_;
  unsigned connections_ = 0;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  Target target(input.ConsumeBool(), input);
  for (int steps = 0; steps < 64 && input.remaining_bytes() != 0; ++steps) target.step(input);
  target.finish();
  return 0;
}

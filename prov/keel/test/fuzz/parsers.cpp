// Addresses, handshakes, settings and the contents of a ring, from arbitrary bytes.
#include <cstdlib>
#include <memory>

#include "association/wire.h"
#include "base/range.h"
#include "transport/shm/handshake.h"
#include "transport/shm/ring.h"
#include "transport/tcp/handshake.h"
#include "transport/verbs/handshake.h"

using namespace keel;

namespace {

void read_ring(std::span<const std::byte> bytes) {
  const auto segment = std::make_unique<shm::RingSegment>();
  // A size that may be far too large, a staging that may not exist, and an offset near the end.
  struct Forged {
    int16_t size;
    uint8_t staging;
    int8_t kib_from_end;
  } forged;
  for (uint32_t i = 0; i < std::min<size_t>(bytes.size() / sizeof forged, shm::kSlotCount); ++i) {
    std::memcpy(&forged, &bytes[i * sizeof forged], sizeof forged);
    const shm::BulkNote note{static_cast<shm::Staging>(forged.staging % 5),
                             shm::kBounceBytes - 1024 * forged.kib_from_end, 0};
    segment->slots[i].stamp = i + 1;
    segment->slots[i].size = static_cast<uint32_t>(forged.size);
    std::memcpy(segment->slots[i].payload, &note, sizeof note);
  }
  static const std::vector<std::byte> bounce(shm::kBounceBytes);
  shm::RingReader reader(segment.get(), bounce.data());
  for (; reader.has_packet(); reader.release()) {
    Packet packet;
    shm::BulkNote note;
    if (!reader.take(packet, note)) return;
    const Range allowed =
        packet.size <= shm::kSlotPayload     ? Range::of(segment->slots, sizeof segment->slots)
        : note.staging == shm::Staging::ring ? Range::of(segment->data, sizeof segment->data)
                                             : Range::of(bounce.data(), bounce.size());
    if (!allowed.contains(Range::of(packet.payload, packet.size))) std::abort();
  }
}

// Several encodings may mean one address, so it is the meaning that must survive.
void read_address(std::span<const std::byte> bytes) {
  if (bytes.size() < sizeof(Address::Bytes)) return;
  const Address address = Address::from_bytes(bytes.data());
  if (Address::from_text(address.text_with_secret()).to_bytes() != address.to_bytes()) std::abort();
}

void read_greeting(std::span<const std::byte> bytes) {
  static const Address self = Address::of_new_endpoint();
  tcp::Greeting greeting;
  tcp::Greeting::check_start(bytes);
  std::memcpy(static_cast<void*>(&greeting), bytes.data(), std::min(bytes.size(), sizeof greeting));
  if (tcp::Handshake(self, {}).on_greeting(greeting) == Refusal::none) std::abort();
}

// Its host's name goes into lines that the user reads.
void read_hello(std::span<const std::byte> bytes) {
  const auto hello =
      association::Hello::parse(bytes.first(std::min(bytes.size(), sizeof(association::Hello))));
  if (hello && std::ranges::any_of(std::string_view(hello->host.data()),
                                   [](char letter) { return std::isgraph(letter) == 0; }))
    std::abort();
}

void parse(uint8_t choice, std::span<const std::byte> bytes) {
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const auto specs = setting_specs();
  switch (choice % 8) {
    case 0:
      return read_address(bytes);
    case 1:
      return void(Address::from_text("fi_keel://" + text));
    case 2:
      return choice < 128 ? void(shm::parse_hello(bytes)) : read_hello(bytes);
    case 3:
      return choice < 128 ? void(shm::parse_answer(bytes)) : void(shm::parse_challenge(bytes));
    case 4:
      return void(verbs::Hello::parse(bytes.data(), bytes.size()));
    case 5:
      return void(load_settings([&](const SettingSpec& spec) {
        return &spec == &specs[choice / 8 % specs.size()] ? text.c_str() : nullptr;
      }));
    case 6:
      return read_greeting(bytes);
    default:
      return read_ring(bytes);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  if (size != 0) parse(data[0], std::as_bytes(std::span(data + 1, size - 1)));
  return 0;
} catch (const Error& error) {
  if (error.text().empty()) std::abort();
  return 0;
}

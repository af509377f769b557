// Addresses, handshakes, settings and the contents of a ring, from arbitrary bytes.
#include <cstdlib>
#include <memory>

#include "base/range.h"
#include "shm/handshake.h"
#include "shm/ring.h"
#include "verbs/handshake.h"

using namespace keel;

namespace {

void read_ring(std::span<const std::byte> bytes) {
  const auto segment = std::make_unique<shm::Segment>();
  // Each two bytes are a size, or with their top bit a size far too large.
  for (uint32_t i = 0; i < std::min<size_t>(bytes.size() / 2, shm::kSlotCount); ++i) {
    int16_t size = 0;
    std::memcpy(&size, &bytes[size_t{2} * i], sizeof size);
    segment->slots[i].stamp = i + 1;
    segment->slots[i].size = static_cast<uint32_t>(size);
  }
  const Range whole = Range::of(segment.get(), sizeof(shm::Segment));
  shm::RingReader reader(segment.get());
  for (Packet packet; reader.has_packet() && reader.take(packet); reader.release())
    if (!(packet.size > shm::kSlotPayload ? Range::of(segment->data, sizeof segment->data) : whole)
             .contains(Range::of(packet.payload, packet.size)))
      std::abort();
}

void parse(uint8_t choice, std::span<const std::byte> bytes) {
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const auto specs = setting_specs();
  switch (choice % 7) {
    case 0:
      if (bytes.size() >= sizeof(Address::Bytes) &&
          std::memcmp(
              Address::from_text(Address::from_bytes(bytes.data()).text()).to_bytes().data(),
              bytes.data(), sizeof(Address::Bytes)) != 0)
        std::abort();
      return;
    case 1:
      return void(Address::from_text("fi_keel://" + text));
    case 2:
      return void(shm::parse_hello(bytes));
    case 3:
      return void(shm::parse_answer(bytes));
    case 4:
      return void(verbs::Hello::parse(bytes.data(), bytes.size()));
    case 5:
      return void(load_settings([&](const SettingSpec& spec) {
        return &spec == &specs[choice / 7 % specs.size()] ? text.c_str() : nullptr;
      }));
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

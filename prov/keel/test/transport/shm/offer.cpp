#include "transport/shm/offer.h"

#include "fabtests/harness/runner.h"

namespace keel::shm {

namespace {

struct OpenOffer {
  bool finish() { return finish_offer(slot, &payload, &room, 1); }

  Slot slot{};
  std::byte payload{7};
  std::byte room{0};
};

}  // namespace

TEST(an_offer_that_is_fetched_in_time_is_never_copied) {
  OpenOffer offer;
  CHECK(fetch_offer(offer.slot, [] { return true; }) == Fetch::taken);
  CHECK(offer.finish() && offer.room == std::byte{0});
}

TEST(an_offer_that_nobody_claims_is_copied_and_not_read) {
  OpenOffer offer;
  CHECK(!offer.finish() && offer.room == offer.payload);
  bool has_read = false;
  CHECK(fetch_offer(offer.slot, [&] { return has_read = true; }) == Fetch::copied && !has_read);
}

TEST(what_a_slow_reader_fetched_after_its_writer_left_does_not_count) {
  for (const bool has_read : {true, false}) {
    OpenOffer offer;
    const auto read = [&] {
      CHECK(!offer.finish());
      return has_read;
    };
    CHECK(fetch_offer(offer.slot, read) == Fetch::copied && offer.room == offer.payload);
  }
}

TEST(a_reader_that_cannot_fetch_waits_for_the_copy) {
  OpenOffer offer;
  for (int tries = 0; tries < 2; ++tries)
    CHECK(fetch_offer(offer.slot, [] { return false; }) == Fetch::pending);
  CHECK(!offer.finish() && offer.room == offer.payload);
  CHECK(fetch_offer(offer.slot, [] { return false; }) == Fetch::copied);
}

TEST(a_buffer_is_a_repeat_until_it_is_written) {
  Repeats repeats;
  std::byte bytes[1000] = {};
  CHECK(!repeats.is_repeat(bytes, sizeof bytes) && repeats.is_repeat(bytes, sizeof bytes));
  std::memset(bytes, 1, sizeof bytes);
  CHECK(!repeats.is_repeat(bytes, sizeof bytes) && repeats.is_repeat(bytes, sizeof bytes));
  CHECK(!repeats.is_repeat(bytes + 8, sizeof bytes - 8));
}

}  // namespace keel::shm

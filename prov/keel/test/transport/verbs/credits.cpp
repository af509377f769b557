#include "transport/verbs/credits.h"

#include <algorithm>
#include <deque>
#include <random>

#include "fabtests/harness/runner.h"

namespace keel::verbs {

// Packets and notices are in order in each direction, and take any time.
TEST(a_sender_never_has_more_credit_than_buffers_and_is_never_left_without) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    CreditWindow window(kLeastWindow + random() % 8);
    uint32_t credits = window.size();
    uint32_t unposted = 0;
    // A packet is 0, and anything else a surrender.
    std::deque<uint32_t> outward;
    std::deque<uint32_t> back;
    const auto take = [](std::deque<uint32_t>& queue) {
      const uint32_t first = queue.front();
      queue.pop_front();
      return first;
    };
    for (int step = 0; step < 2000; ++step) {
      const auto choice = random() % 6;
      if (choice < 2 && credits != 0) {
        --credits;
        outward.push_back(0);
      } else if (choice == 2 && !outward.empty()) {
        const uint32_t given = take(outward);
        CHECK(given == 0 ? window.charge() : window.surrendered(given));
        unposted += given == 0 ? 1 : 0;
      } else if (choice == 3) {
        window.reposted(std::exchange(unposted, 0));
        if (random() % 4 == 0) window.resize(static_cast<uint32_t>(random() % 12));
        if (window.is_due()) window.repaid(back.emplace_back(window.owed()));
        CHECK(credits != 0 || !outward.empty() || !back.empty());
      } else if (choice == 4 && !back.empty()) {
        credits += take(back);
      } else if (choice == 5 && credits > kLeastWindow && random() % 8 == 0) {
        outward.push_back(std::exchange(credits, kLeastWindow) - kLeastWindow);
      }
      CHECK_THAT(credits + unposted + std::ranges::count(outward, 0), <=, window.size());
    }
  }
}

TEST(a_sender_that_oversteps_its_credit_is_caught) {
  CreditWindow window(3);
  CHECK(!window.surrendered(2) && window.charge() && window.charge() && window.charge() &&
        !window.charge());
}

}  // namespace keel::verbs

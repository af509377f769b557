// How reads are divided, and how streams are tried, on made-up links and a made-up clock.
#include <deque>

#include "association/stream_trial.h"
#include "association/striper.h"
#include "base/settings.h"
#include "fabtests/harness/runner.h"

using namespace keel;
using namespace keel::association;

namespace {

// It moves so many bytes in each nanosecond, one read after another.
class Cable final : public Link, public DirectIo {
 public:
  Cable(const Nanos& time, double rate) : Link({}, unused_, unused_), time_(time), rate_(rate) {
    direct = this;
    state = State::ready;
  }

  Direct read(LocalBuffer to, RemoteBuffer /*from*/, void* request) noexcept override {
    const Nanos start = reads.empty() ? time_ : reads.back().first;
    reads.emplace_back(start + static_cast<Nanos>(static_cast<double>(to.size) / rate_), request);
    return Direct::started;
  }
  std::byte* reserve(size_t /*size*/) noexcept override { return nullptr; }
  void commit(const PacketHeader& /*header*/, size_t /*size*/,
              Urgency /*urgency*/) noexcept override {}
  LinkActivity activity() const noexcept override { return {}; }
  void check_liveness(Nanos /*time*/, bool /*awaited*/) noexcept override {}
  bool say_goodbye() noexcept override { return true; }
  void abort(Error /*cause*/) noexcept override {}
  PathReport describe() const override { return {}; }

  std::deque<std::pair<Nanos, void*>> reads;

 private:
  static inline uint64_t unused_ = 0;
  const Nanos& time_;
  const double rate_;
};

// The rate of the last of so many reads, as a part of the cables' sum.
double efficiency(const std::vector<double>& rates, size_t size, size_t count) {
  Nanos time = kSecond;
  std::deque<Cable> cables;
  double sum = 0;
  for (const double rate : rates) cables.emplace_back(time, rate), sum += rate;
  Striper striper(cables.front(), Clock(time), Settings().stripe_unit);
  for (size_t index = 1; index < cables.size(); ++index)
    striper.rails.push_back({cables[index], index, 0, {{0, {1, 0}}}});
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(size);
  std::optional<Striper::Ended> ended;
  while (count-- != 0) {
    striper.add({memory.get(), size}, {1, 0}, 0, 1, nullptr);
    for (striper.deal(); !(ended = striper.take_ended()); striper.deal()) {
      Cable& next = *std::ranges::min_element(cables, {}, [](const Cable& cable) {
        return cable.reads.empty() ? kForEver : cable.reads.front().first;
      });
      CHECK(!next.reads.empty());
      time = next.reads.front().first;
      CHECK(striper.finish(next, next.reads.front().second));
      next.reads.pop_front();
    }
  }
  return ended && ended->is_whole
             ? static_cast<double>(size) / static_cast<double>(ended->elapsed) / sum
             : 0;
}

// Returns the part of a minute's time that went to reads on each number of streams.
std::map<unsigned, double> trial_on(const std::function<double(unsigned streams, Nanos)>& rate) {
  constexpr size_t kSize = 4 << 20;
  constexpr Nanos kEnd = 60 * kSecond;
  StreamTrial trial;
  std::map<unsigned, double> parts;
  for (Nanos time = 0; time < kEnd;) {
    trial.consider(time, 8);
    const unsigned streams = trial.in_use();
    const auto elapsed = static_cast<Nanos>(kSize / rate(streams, time));
    trial.record(streams, kSize, elapsed, time += elapsed);
    parts[streams] += static_cast<double>(elapsed) / kEnd;
  }
  return parts;
}

}  // namespace

TEST(rails_of_any_rates_finish_together) {
  for (const std::vector<double>& rates :
       {std::vector{0.25, 0.25}, {0.25, 0.0625}, {0.0625, 0.25}, {12.0, 3.0, 3.0, 25.0}}) {
    CHECK_THAT(efficiency(rates, 4 << 20, 3), >, 0.98);
    // Even the very first, if it is long.
    CHECK_THAT(efficiency(rates, 256 << 20, 1), >, 0.98);
  }
}

TEST(streams_double_while_that_is_faster_and_halve_when_it_no_longer_is) {
  CHECK_THAT(trial_on([](unsigned streams, Nanos) { return 0.125 * streams; })[8], >, 0.98);
  CHECK_THAT(trial_on([](unsigned streams, Nanos) { return std::min(0.125 * streams, 0.5); })[4], >,
             0.98);
  CHECK_THAT(trial_on([](unsigned streams, Nanos) { return 1 + 0.05 * streams; })[1], >, 0.99);
  const auto capped_at_first = [](unsigned streams, Nanos time) {
    return time < 2 * kSecond ? 0.125 * streams : 1.0;
  };
  CHECK_THAT(trial_on(capped_at_first)[1], >, 0.8);
}

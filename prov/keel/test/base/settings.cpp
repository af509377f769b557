#include "base/settings.h"

#include "base/words.h"
#include "fabtests/harness/runner.h"

using namespace keel;
using keel::test::thrown_by;

static Settings with(const std::string& variable, const char* value) {
  return load_settings(
      [&](const SettingSpec& spec) { return variable == spec.variable ? value : nullptr; });
}

TEST(sizes_are_read_as_people_write_them) {
  for (const char* text : {"65536", "64k", "64K", "64 KiB", "64kb", " 64 KB\r", "\"64k\"",
                           "0x10000", "0.0625M", "65536 bytes"})
    CHECK_EQ(parse_size(text).value_or(0), 65536);
  for (const char* text :
       {"", "k", "-1", "64q", "64 kk", "1.5", "6 4", "99999999999999999999", "17179869184g"})
    CHECK(!parse_size(text));
}

TEST(switches_and_lists_are_read_as_people_write_them) {
  for (const char* text : {"1", "ON", "yes", "True"})
    CHECK(with("FI_KEEL_STATS", text).print_stats);
  for (const char* text : {"0", "Off", "no", ""}) CHECK(!with("FI_KEEL_STATS", text).print_stats);
  CHECK(with("FI_KEEL_SINGLE_COPY", "AUTO").single_copy == SingleCopy::automatic);
  for (const char* text : {"verbs,shm", "SHM, Verbs", "shm verbs"})
    CHECK(with("FI_KEEL_TRANSPORTS", text).use_shm && with("FI_KEEL_TRANSPORTS", text).use_verbs);
  CHECK(!with("FI_KEEL_TRANSPORTS", "verbs").use_shm);
  CHECK(!with("FI_KEEL_TRANSPORTS", "shm,verbs").use_tcp);
  for (const char* text : {"Auto", "TCP, shm"})
    CHECK(with("FI_KEEL_TRANSPORTS", text).use_shm && with("FI_KEEL_TRANSPORTS", text).use_tcp);
  for (const char* text : {"5000-5009", "5000 - 5009", "5000:5009"}) {
    const PortRange range = with("FI_KEEL_PORT_RANGE", text).port_range.value_or(PortRange{});
    CHECK(range.first == 5000 && range.last == 5009);
  }
}

TEST(times_and_small_numbers_are_read_as_people_write_them) {
  for (const char* text : {"90", "90s", "90 S", "1.5 min", "90000ms", "0.025 h"})
    CHECK_EQ(with("FI_KEEL_CONNECT_TIMEOUT", text).connect_timeout, 90 * kSecond);
  for (const char* text : {"0", "-5", "soon", "5 k", "nan", "1e99"})
    CHECK_HAS(thrown_by([&] { with("FI_KEEL_CONNECT_TIMEOUT", text); }), "from 100 ms to 24 h");
  CHECK_EQ(with("FI_KEEL_PEER_TIMEOUT", "2 MIN").peer_timeout, 120 * kSecond);
  CHECK_EQ(with("FI_KEEL_PEER_TIMEOUT", "Unlimited").peer_timeout, kForEver);
  CHECK_HAS(thrown_by([] { with("FI_KEEL_PEER_TIMEOUT", "0"); }), "unlimited, or a time");
  CHECK(with("FI_KEEL_MAX_QPS", "1k").max_queue_pairs == 1024 &&
        with("FI_KEEL_MAX_QPS", "Unlimited").max_queue_pairs == SIZE_MAX);
  CHECK_HAS(thrown_by([] { with("FI_KEEL_MAX_QPS", "1"); }), "a count of 2 or more");
  CHECK_HAS(thrown_by([] { with("FI_KEEL_TRAFFIC_CLASS", "256"); }), "from 0 to 255");
  CHECK_HAS(thrown_by([] { with("FI_KEEL_SERVICE_LEVEL", "16"); }), "from 0 to 15");
}

TEST(a_bad_value_is_named_with_what_is_accepted) {
  CHECK_EQ(thrown_by([] { with("FI_KEEL_TRANSPORTS", "udp"); }),
           "FI_KEEL_TRANSPORTS=\"udp\" is not understood; it accepts auto, or a list of shm, verbs "
           "and tcp");
  for (const char* range : {"0", "9-8", "1-65536", "-5", "5-", "1-2-3", "http"})
    CHECK_HAS(thrown_by([&] { with("FI_KEEL_PORT_RANGE", range); }), "such as 50000-50255");
  CHECK_HAS(thrown_by([] { with("FI_KEEL_EAGER_LIMIT", "1g"); }), "from 0 to 512 KiB");
  for (const char* count : {"0", "17", "-1", "two"})
    CHECK_HAS(thrown_by([&] { with("FI_KEEL_MAX_RAILS", count); }), "a count from 1 to 16");
  CHECK(with("FI_KEEL_MAX_RAILS", "Off").max_rails == 1 &&
        with("FI_KEEL_MAX_RAILS", "auto").max_rails == 8);
  CHECK_HAS(thrown_by([] { with("FI_KEEL_SHM_DIR", "here"); }), "an absolute path");
  CHECK_HAS(thrown_by([] { with("FI_MR_CACHE_MONITOR", "magic"); }), "or disabled");
}

TEST(every_default_is_accepted_and_is_the_default) {
  const Settings given = load_settings([](const SettingSpec& spec) { return spec.fallback; });
  const Settings plain;
  CHECK(given.use_shm && given.use_verbs && given.iface.empty() && given.shm_dir == plain.shm_dir &&
        !given.eager_limit);
  CHECK(given.cache_max_count == plain.cache_max_count &&
        given.cache_max_size == plain.cache_max_size);
}

TEST(a_misspelt_name_is_reported) {
  const char* environment[] = {"FI_KEEL_STATS=1", "FI_KEEL_TRANSPORT=shm", "FI_KEELHAUL=1",
                               nullptr};
  const auto complaints = unknown_settings(environment);
  CHECK_EQ(complaints.size(), 1);
  CHECK_HAS(
      complaints[0],
      "FI_KEEL_TRANSPORT is not a setting and is ignored; the settings are FI_KEEL_TRANSPORTS,");
}

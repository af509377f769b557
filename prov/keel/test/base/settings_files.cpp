#include "base/settings_files.h"

#include "fabtests/harness/runner.h"
#include "fabtests/harness/sandbox.h"

namespace keel {
namespace {

// A site's file and a user's, and no environment but FI_KEEL_MAX_RAILS.
struct TwoFiles {
  explicit TwoFiles(const std::string& of_site, const std::string& of_user = {}) {
    test::write_file(paths[0], of_site);
    if (!of_user.empty()) test::write_file(paths[1], of_user);
  }
  Settings load(const char* rails = nullptr) const {
    return SettingsFiles(paths).load([&](const SettingSpec& spec) {
      return spec.variable == std::string("FI_KEEL_MAX_RAILS") ? rails : nullptr;
    });
  }

  const test::TemporaryDirectory folder;
  const std::vector<std::string> paths{folder.path + "/site", folder.path + "/user"};
};

std::string as_utf16(const std::string& ascii, bool is_big_endian) {
  std::string bytes = is_big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char each : ascii)
    bytes += is_big_endian ? std::string{0, each} : std::string{each, 0};
  return bytes;
}

}  // namespace

TEST(a_settings_file_reads_the_same_however_it_was_saved) {
  const std::string plain = "FI_KEEL_PEER_TIMEOUT=2 min\r\nFI_KEEL_SHM_DIR=/Run/a#b c\r\n";
  for (const std::string& text : std::initializer_list<std::string>{
           plain, "\xef\xbb\xbf" + plain, as_utf16(plain, false), as_utf16(plain, true),
           "peer_timeout=2 MIN\rShm-Dir=/Run/a#b c", "# a = 'b\n\n[keel]\n  ; c\n" + plain,
           "\tfi_keel_peer_timeout  =  2 min  # why\n   shm_dir = /Run/a#b c ; so \n",
           "export FI_KEEL_PEER_TIMEOUT=\"2 min\"\nexport  FI_KEEL_SHM_DIR='/Run/a#b c' # d\n",
           "peer_timeout = 1\nstats = # none\n" + plain}) {
    const Settings settings = TwoFiles(text).load();
    CHECK_EQ(settings.peer_timeout, 120 * kSecond);
    CHECK_EQ(settings.shm_dir, "/Run/a#b c");
  }
}

TEST(the_environment_comes_before_a_users_file_and_that_before_the_sites) {
  const TwoFiles files("max_rails=2\nstats=on\nFI_MR_CACHE_MAX_COUNT=7", "max_rails=3");
  CHECK_EQ(files.load("4").max_rails, 4);
  CHECK_EQ(files.load("").max_rails, 3);
  CHECK(files.load().print_stats && files.load().cache_max_count == 7);
  CHECK_EQ(TwoFiles("max_rails=2").load().max_rails, 2);
}

TEST(a_bad_line_is_named_with_its_file_number_and_cause) {
  for (const auto& [line, cause] :
       {std::pair<std::string, const char*>("max_rails 2",
                                            "'=' character not found in \"max_rails 2\""),
        {"= 2", "key expected"},
        {"[keel", "unmatched '['"},
        {"iface = \"eth0", "a quote that does not end the value"},
        {"iface = 'eth0' eth1", "a quote that does not end the value"},
        {std::string("iface=a\0b", 9), "a null byte"},
        {"stats = perhaps", "FI_KEEL_STATS=\"perhaps\" is not understood; it accepts on or off"}}) {
    const TwoFiles files("# one\r\n\r\n" + line + "\r\nmax_rails=2\r\n");
    CHECK_HAS(test::thrown_by([&] { files.load(); }), files.paths[0] + ":3: " + cause);
  }
  const TwoFiles misspelt("\nmax_rail=2\nstats=on");
  CHECK_HAS(SettingsFiles(misspelt.paths).complaints().at(0), "/site:2: max_rail is not a setting");
  CHECK(misspelt.load().print_stats);
  CHECK(test::thrown_by([&] { misspelt.load("many"); }).starts_with("FI_KEEL_MAX_RAILS=\"many\""));
  CHECK_HAS(test::thrown_by([&] { SettingsFiles({misspelt.folder.path}); }), "is not a plain file");
}

}  // namespace keel

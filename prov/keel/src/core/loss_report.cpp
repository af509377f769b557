#include "core/loss_report.h"

#include <atomic>

#include "base/hash.h"
#include "base/log.h"
#include "base/per_process.h"

namespace keel::core {
namespace {

constexpr unsigned kMostReports = 3;

const char* remedy_for(const Error& cause) {
  switch (cause.code()) {
    case FI_ECONNRESET:
    case FI_ECONNREFUSED:
      return "See whether its process has failed or was killed, and why";
    case FI_EHOSTUNREACH:
      return "Check that host and the network; keel-check tries the path";
    case FI_EKEYREJECTED:
      return "Give both ends the same auth_key";
    case FI_EACCES:
      return "Pass its whole address, and give different users an auth_key";
    case FI_ENOPROTOOPT:
      return "Run one version of keel on all ranks";
    default:
      return "FI_LOG_LEVEL=warn at both ends shows more";
  }
}

struct Reports {
  std::atomic<uint64_t> count{0};
  std::atomic<uint64_t> last_setting{0};
};

}  // namespace

void report_loss(const std::string& name, const Error& cause, const std::string& lost) {
  auto& reports = per_process<Reports>();
  // A setting that bars one peer bars them all, so the same cause is not reported twice in a row.
  const std::string text = cause.text();
  const size_t setting = text.rfind("FI_KEEL_");
  if (setting != std::string::npos && lost.empty()) {
    const uint64_t digest = hash_bytes(text.data(), text.find("FI_KEEL_")) + mix(cause.code());
    if (reports.last_setting.exchange(digest) == digest) return;
  }
  const uint64_t earlier = reports.count++;
  if (earlier == kMostReports)
    log::tell_user("more peers are lost or out of reach; FI_LOG_LEVEL=warn lists them");
  if (earlier >= kMostReports) return;
  // If a setting has barred the last transport tried, its value is the remedy, and tell_user adds
  // that value.
  const bool is_barred = setting != std::string::npos &&
                         text.find(", and ", setting) == std::string::npos && lost.empty();
  log::tell_user("cannot reach " + name + ": " + text +
                 (is_barred ? "" : ". " + lost + remedy_for(cause)));
}

}  // namespace keel::core

#include "info/job/show.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <boost/algorithm/string/replace.hpp>
#include <fstream>

#include "info/job/crawler.h"
#include "info/job/output.h"

namespace keel::info::job {
namespace {

// A rank's time to answer grows with the peers that it lists. Only the HTML heat map needs all.
constexpr uint16_t kUsualPeersListed = 32;
constexpr size_t kUsualRows = 32;

Screen screen_now() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return {kUsualRows};
  const char* no_colour = std::getenv("NO_COLOR");
  return {size.ws_row != 0 ? size.ws_row - 1U : kUsualRows,
          size.ws_col != 0 ? size.ws_col : SIZE_MAX, no_colour == nullptr || *no_colour == '\0'};
}

// Each frame goes over the last, so that nothing flickers. Lines do not wrap while it is drawn, or
// the top would scroll away.
std::string as_frame(std::string text) {
  if (isatty(STDOUT_FILENO) == 0) return text + "\n";
  boost::replace_all(text, "\n", "\n\033[K");
  return "\033[?7l\033[H\033[K" + text + "\033[J\033[?7h";
}

void write_page(const std::string& path, const std::string& page) {
  std::ofstream file(path);
  file << page;
  file.close();
  if (!file) throw system_error(("write " + path).c_str());
}

}  // namespace

int show(const Request& request) {
  if (request.watches + request.json + request.prometheus > 1)
    throw Error(FI_EINVAL, "give only one of --watch, --json and --prometheus");
  std::optional<Crawler> crawler;
  try {
    crawler.emplace(request.pid, request.html_file ? UINT16_MAX : kUsualPeersListed);
  } catch (const Error& error) {
    std::fprintf(stderr, "keel-info: %s\n", error.what());
    return 1;
  }
  crawler->look();
  for (;;) {
    crawler->look();
    Job job(crawler->members(), crawler->outsiders());
    const Diagnosis diagnosis(job);
    if (request.html_file) write_page(*request.html_file, as_html(job, diagnosis));
    const std::string text = request.json         ? as_json(job, diagnosis)
                             : request.prometheus ? as_prometheus(job)
                                                  : as_text(job, diagnosis, screen_now());
    std::fputs((request.watches ? as_frame(text) : text).c_str(), stdout);
    checked(std::fflush(stdout), "write the output");
    if (!request.watches) return diagnosis.is_bad ? 1 : 0;
    if (crawler->has_job_ended()) return 0;
  }
}

}  // namespace keel::info::job

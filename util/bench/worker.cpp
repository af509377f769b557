#include "bench/worker.h"

#include <boost/algorithm/hex.hpp>
#include <map>
#include <sstream>

#include "base/path_name.h"
#include "bench/checked.h"
#include "bench/child.h"
#include "bench/computing.h"
#include "bench/messenger.h"
#include "client/job.h"

namespace keel::bench {
namespace {

using client::Endpoint;

class Pair {
 public:
  Pair(const client::Options& options, const Lines& partner, bool is_first)
      : options_(options), partner_(partner), is_first_(is_first) {}

  double run(const std::string& work, size_t size, size_t steps);
  std::string path();

 private:
  Messenger& messenger(Messenger::Kind kind);
  template <class Value>
  Value trade(const Value& value) const;
  double in_style(Messenger::Style style, const std::string& work, size_t size, size_t steps);
  double on_own_endpoint(Messenger::Kind kind, size_t size, size_t steps);
  double one_sided(const std::string& name, size_t size, size_t steps);
  double with_idle_peers(size_t count, size_t steps);
  double counted(const std::string& work, size_t size, size_t steps);

  const client::Options options_;
  const Lines& partner_;
  const bool is_first_;
  std::map<Messenger::Kind, Messenger> messengers_;
  Messenger& link_ = messenger(Messenger::Kind::plain);
  Endpoint& endpoint_ = link_.endpoint;
  const fi_addr_t peer_ = link_.peer;
};

// As hexadecimal text, since the partner may be at the far end of ssh.
template <class Value>
Value Pair::trade(const Value& value) const {
  partner_.write(boost::algorithm::hex_lower(
      std::string(reinterpret_cast<const char*>(&value), sizeof value)));
  const std::string text = partner_.read().value_or("");
  if (text.size() != 2 * sizeof value) throw std::runtime_error("the other worker has failed");
  Value theirs{};
  boost::algorithm::unhex(text, reinterpret_cast<char*>(&theirs));
  return theirs;
}

Messenger& Pair::messenger(Messenger::Kind kind) {
  const auto [place, is_new] = messengers_.try_emplace(kind, options_, kind, is_first_);
  if (is_new) place->second.connect(trade(place->second.endpoint.name()));
  return place->second;
}

double Pair::in_style(Messenger::Style style, const std::string& work, size_t size, size_t steps) {
  link_.style = style;
  const double time = run_two_sided(link_, work, size, steps);
  link_.style = Messenger::Style::plain;
  return time;
}

double Pair::on_own_endpoint(Messenger::Kind kind, size_t size, size_t steps) {
  Messenger& link = messenger(kind);
  link.meet();
  const double time = kind == Messenger::Kind::multi_receive
                          ? multi_receives(link, size, steps)
                          : run_two_sided(link, "pingpong", size, steps);
  link.meet();
  return time;
}

double Pair::one_sided(const std::string& name, size_t size, size_t steps) {
  const bool is_target_busy = name.starts_with("busy-");
  const size_t at_once = name.ends_with("-window") ? kWindow : 1;
  const std::string work = name.substr(is_target_busy ? 5 : 0, name.rfind("-window"));
  const bool writes = work == "write";
  const bool adds = work == "fetch-add";
  const Buffer buffer(size, is_first_ == writes ? 1 : 0);
  client::Window window{};
  const auto region =
      endpoint_.open_region(buffer.data(), size, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
  window = trade(window);
  uint64_t expected = client::pattern_word(1, 0);
  const auto step = [&] {
    const uint64_t one = 1;
    uint64_t previous[kWindow];
    for (size_t i = 0; i < at_once; ++i) {
      if (adds) {
        endpoint_.fetch_add(peer_, one, previous[i], window, link_.next_request());
      } else {
        writes ? endpoint_.write(peer_, buffer.data(), size, window, link_.next_request())
               : endpoint_.read(peer_, buffer.data(), size, window, link_.next_request());
      }
    }
    link_.wait_all();
    // They may take effect in any order.
    for (size_t i = 0; adds && i < at_once; ++i) expect_data(previous[i] - expected < at_once);
    expected += at_once;
  };
  const double time = is_target_busy ? access_to_busy_target(
                                           is_first_, steps, [&] { link_.meet(); }, step)
                      : is_first_ ? time_steps(steps, step)
                                  : 0;
  link_.meet();
  if (!adds) buffer.expect(1);
  return time / static_cast<double>(at_once);
}

double Pair::with_idle_peers(size_t count, size_t steps) {
  const client::Name first = trade(endpoint_.name());
  std::vector<Endpoint> idle;
  idle.reserve(count);
  char token = 0;
  for (size_t i = 0; i < count; ++i) {
    if (is_first_) {
      endpoint_.receive_now(FI_ADDR_UNSPEC, &token, 1, 7);
    } else {
      Endpoint& extra = idle.emplace_back(endpoint_, options_);
      extra.send_now(extra.insert(first), &token, 1, 7);
    }
  }
  for (Endpoint& extra : idle)
    for (int polls = 0; polls < 2000; ++polls) extra.poll();
  // Both sides poll long enough for the extra peers to count as idle.
  for (const auto end = client::Clock::now() + std::chrono::milliseconds(30);
       client::Clock::now() < end;)
    endpoint_.poll();
  link_.meet();
  const double time = run_two_sided(link_, "pingpong", 8, steps);
  link_.meet();
  return time;
}

// "COUNTER/WORK" gives that counter's growth at the first worker, per message that it sends.
double Pair::counted(const std::string& work, size_t size, size_t steps) {
  if (options_.provider != "keel") return -1;
  const std::string name = work.substr(0, work.find('/'));
  const uint64_t before = endpoint_.counter(name);
  const uint64_t sent_before = endpoint_.counter("messages_sent");
  run_two_sided(link_, work.substr(name.size() + 1), size, steps);
  return static_cast<double>(endpoint_.counter(name) - before) /
         static_cast<double>(endpoint_.counter("messages_sent") - sent_before);
}

double Pair::run(const std::string& work, size_t size, size_t steps) {
  link_.meet();
  double result = run_two_sided(link_, work, size, steps);
  if (work.starts_with("read") || work.starts_with("write") || work.starts_with("fetch-add") ||
      work.starts_with("busy-"))
    result = one_sided(work, size, steps);
  if (work.starts_with("overlap-")) result = overlap(link_, work == "overlap-send", size, steps);
  if (work == "exchange") result = exchange_beside_computing(link_, size, steps);
  if (work.starts_with("delivered"))
    result = in_style(Messenger::Style::delivered, work == "delivered" ? "pingpong" : "window",
                      size, steps);
  if (work == "pieces") result = in_style(Messenger::Style::pieces, "pingpong", size, steps);
  if (work == "counters") result = on_own_endpoint(Messenger::Kind::counters, size, steps);
  if (work == "blocking") result = on_own_endpoint(Messenger::Kind::blocking, size, steps);
  if (work == "multi-receive")
    result = on_own_endpoint(Messenger::Kind::multi_receive, size, steps);
  if (work == "checked") result = nanoseconds_of([&] { check_operations(endpoint_, peer_, size); });
  if (work == "idle-peers" && options_.provider == "keel") result = with_idle_peers(size, steps);
  if (work.find('/') != std::string::npos) result = counted(work, size, steps);
  link_.meet();
  return result < 0 && is_first_ ? run_solo(options_, work, size, steps) : result;
}

std::string Pair::path() {
  if (options_.provider != "keel") return {};
  link_.meet();
  const fi_keel_peer peer = endpoint_.path(peer_);
  return std::string(path_name(peer.path)) + " (" + peer.reason + ")";
}

}  // namespace

void run_worker(const std::string& provider, const std::string& second_command) {
  const bool is_first = !second_command.empty();
  const Lines orders;
  std::optional<Child> second;
  if (is_first) second.emplace(second_command);
  client::pin_to_core(is_first ? 0 : 1);
  client::Options options;
  options.provider = provider;
  if (std::getenv(kThreadSafeVariable) != nullptr)
    options.adjust_hints = [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; };
  Pair pair(options, second ? *second : orders, is_first);
  if (const std::string path = pair.path(); is_first && !path.empty()) orders.write("path " + path);

  while (const std::optional<std::string> order = orders.read()) {
    if (second) second->write(*order);
    std::string work;
    size_t size = 0;
    size_t steps = 0;
    if (!(std::istringstream(*order) >> work >> size >> steps) || steps == 0)
      throw std::runtime_error("bad order: " + *order);
    const double result = pair.run(work, size, steps);
    if (is_first) orders.write("result " + std::to_string(result));
  }
}

}  // namespace keel::bench

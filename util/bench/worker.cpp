#include "bench/worker.h"

#include <boost/algorithm/hex.hpp>
#include <sstream>

#include "base/path_name.h"
#include "bench/checked.h"
#include "bench/child.h"
#include "bench/computing.h"
#include "client/job.h"

namespace keel::bench {
namespace {

using client::Endpoint;
using client::Request;

constexpr size_t kMostRequests = 2048;

class Pair {
 public:
  Pair(const client::Options& options, const Lines& partner, bool is_first)
      : options_(options),
        partner_(partner),
        is_first_(is_first),
        endpoint_(options),
        inject_size_(endpoint_.info().tx_attr->inject_size),
        peer_(endpoint_.insert(trade(endpoint_.name()))) {}

  bool is_first() const { return is_first_; }
  // As in an MPI, what can be injected is.
  void send(const void* data, size_t size, uint64_t tag) {
    if (awaits_delivery_) return send_delivered(data, size, tag);
    size <= inject_size_ ? endpoint_.inject(peer_, data, size, tag)
                         : endpoint_.send(peer_, data, size, tag, next_request());
  }
  void receive(void* data, size_t size, uint64_t tag) {
    endpoint_.receive(peer_, data, size, tag, next_request());
  }
  void wait_all() {
    for (size_t i = 0; i < started_; ++i) endpoint_.wait(requests_[i]);
    started_ = 0;
  }

  double run(const std::string& work, size_t size, size_t steps);
  std::string path();

 private:
  Request& next_request() { return requests_.at(started_++); }
  template <class Value>
  Value trade(const Value& value) const;
  void meet();
  void send_delivered(const void* data, size_t size, uint64_t tag);
  double delivered(const std::string& work, size_t size, size_t steps);
  double one_sided(const std::string& name, size_t size, size_t steps);
  double with_idle_peers(size_t count, size_t steps);
  double counted(const std::string& work, size_t size, size_t steps);

  const client::Options options_;
  const Lines& partner_;
  const bool is_first_;
  Endpoint endpoint_;
  const size_t inject_size_;
  const fi_addr_t peer_;
  std::vector<Request> requests_ = std::vector<Request>(kMostRequests);
  size_t started_ = 0;
  bool awaits_delivery_ = false;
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

// Unlike an inject, the send's completion shows that the other side is not left waiting.
void Pair::meet() {
  char tokens[2] = {};
  receive(&tokens[0], 1, UINT32_MAX);
  endpoint_.send(peer_, &tokens[1], 1, UINT32_MAX, next_request());
  wait_all();
}

void Pair::send_delivered(const void* data, size_t size, uint64_t tag) {
  Request& request = next_request();
  const iovec part{const_cast<void*>(data), size};
  const fi_msg_tagged call{&part, nullptr, 1, peer_, tag, 0, &request, 0};
  endpoint_.start("fi_tsendmsg", request, [&] {
    return fi_tsendmsg(endpoint_.get(), &call, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  });
}

double Pair::delivered(const std::string& work, size_t size, size_t steps) {
  awaits_delivery_ = true;
  const double time =
      run_two_sided(*this, work == "delivered" ? "pingpong" : "window", size, steps);
  awaits_delivery_ = false;
  return time;
}

double Pair::one_sided(const std::string& name, size_t size, size_t steps) {
  const bool is_target_busy = name.starts_with("busy-");
  const std::string work = name.substr(is_target_busy ? 5 : 0);
  const bool writes = work == "write";
  const Buffer buffer(size, is_first_ == writes ? 1 : 0);
  client::Window window{};
  const auto region =
      endpoint_.open_region(buffer.data(), size, FI_REMOTE_READ | FI_REMOTE_WRITE, window);
  window = trade(window);
  uint64_t expected = client::pattern_word(1, 0);
  const auto step = [&] {
    const uint64_t one = 1;
    uint64_t previous = 0;
    if (work == "fetch-add") {
      endpoint_.fetch_add(peer_, one, previous, window, next_request());
    } else {
      writes ? endpoint_.write(peer_, buffer.data(), size, window, next_request())
             : endpoint_.read(peer_, buffer.data(), size, window, next_request());
    }
    wait_all();
    if (work == "fetch-add") expect_data(previous == expected++);
  };
  const double time = is_target_busy ? access_to_busy_target(
                                           is_first_, steps, [&] { meet(); }, step)
                      : is_first_ ? time_steps(steps, step)
                                  : 0;
  meet();
  if (work != "fetch-add") buffer.expect(1);
  return time;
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
  meet();
  const double time = ping_pong(*this, 8, steps, false);
  meet();
  return time;
}

// "COUNTER/WORK" gives that counter's growth at the first worker, per message that it sends.
double Pair::counted(const std::string& work, size_t size, size_t steps) {
  if (options_.provider != "keel") return -1;
  const std::string name = work.substr(0, work.find('/'));
  const uint64_t before = endpoint_.counter(name);
  const uint64_t sent_before = endpoint_.counter("messages_sent");
  run_two_sided(*this, work.substr(name.size() + 1), size, steps);
  return static_cast<double>(endpoint_.counter(name) - before) /
         static_cast<double>(endpoint_.counter("messages_sent") - sent_before);
}

double Pair::run(const std::string& work, size_t size, size_t steps) {
  meet();
  double result = run_two_sided(*this, work, size, steps);
  if (work == "read" || work == "write" || work == "fetch-add" || work.starts_with("busy-"))
    result = one_sided(work, size, steps);
  if (work.starts_with("overlap-")) result = overlap(*this, work == "overlap-send", size, steps);
  if (work.starts_with("delivered")) result = delivered(work, size, steps);
  if (work == "checked") result = nanoseconds_of([&] { check_operations(endpoint_, peer_, size); });
  if (work == "idle-peers" && options_.provider == "keel") result = with_idle_peers(size, steps);
  if (work.find('/') != std::string::npos) result = counted(work, size, steps);
  meet();
  return result < 0 && is_first_ ? run_solo(options_, work, size, steps) : result;
}

std::string Pair::path() {
  if (options_.provider != "keel") return {};
  meet();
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

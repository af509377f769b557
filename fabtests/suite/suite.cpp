// keel-fabtests GROUP[,GROUP...] [PATTERN...]
#include "fabtests/suite/suite.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <deque>
#include <filesystem>
#include <sstream>

#include "client/installation.h"
#include "fabtests/harness/nic.h"

namespace keel::test {
namespace {

std::string tested_transport;
unsigned first_user = 0;

}  // namespace

// KEEL_TEST_IFACES lists the devices that the ranks take in turn.
void choose_transport(size_t rank) {
  setenv("FI_KEEL_TRANSPORTS", tested_transport.c_str(), 1);
  if (on_tcp()) setenv("FI_KEEL_IFACE", "lo", 1);
  const char* listed = std::getenv("KEEL_TEST_IFACES");
  std::vector<std::string> devices;
  std::istringstream words(listed != nullptr && on_verbs() ? listed : "");
  for (std::string word; words >> word;) devices.push_back(word);
  if (!devices.empty()) setenv("FI_KEEL_IFACE", devices[rank % devices.size()].c_str(), 1);
}

size_t unless_sanitized(size_t usual, [[maybe_unused]] size_t sanitized) {
#ifdef KEEL_SANITIZED
  return at_scale(sanitized, usual);
#else
  return usual;
#endif
}

bool on_verbs() { return tested_transport == "verbs"; }
bool on_tcp() { return tested_transport == "tcp"; }

void run(size_t ranks, const std::function<void(Rank&)>& body) {
  run_job(ranks, [&](Rank& rank) {
    choose_transport(rank.index);
    body(rank);
  });
}

void run(size_t ranks, const Options& options, const std::function<void(Rank&, Endpoint&)>& body) {
  run(ranks, [&](Rank& rank) {
    Endpoint endpoint(options);
    join(rank, endpoint);
    body(rank, endpoint);
    rank.barrier();
    CHECK(on_shm() || endpoint.counter("shm_pipelined_bytes") == 0);
    CHECK(on_verbs() || endpoint.counter("verbs_sends") == 0);
    CHECK(on_tcp() || endpoint.counter("tcp_sent_bytes") == 0);
  });
}

void run_pair_with(const char* setting, const char* value,
                   const std::function<void(Rank&, Endpoint&)>& body) {
  const Setting scoped(setting, value);
  run_pair(body);
}

Options with_mr_mode(int mode) {
  Options options;
  options.adjust_hints = [mode](fi_info& hints) { hints.domain_attr->mr_mode = mode; };
  return options;
}

Options serving(Options options) {
  options.adjust_hints = [adjust = options.adjust_hints](fi_info& hints) {
    if (adjust) adjust(hints);
    hints.addr_format = FI_SOCKADDR_IN;
  };
  return options;
}

void while_computing(Rank& rank, const std::function<void()>& body) {
  const auto polling = std::exchange(rank.while_waiting, nullptr);
  body();
  rank.while_waiting = polling;
}

// SIGSTOP stops the threads one by one, so this waits for all of them.
void while_stopped(Rank& rank, size_t other, const std::function<void()>& body) {
  const pid_t pid = rank.pid_of(other);
  CHECK(kill(pid, SIGSTOP) == 0);
  rank.wait_until("the stop", [&] {
    return std::ranges::all_of(
        std::filesystem::directory_iterator("/proc/" + std::to_string(pid) + "/task"),
        [](const auto& task) {
          return read_file(task.path() / "stat").find(") T ") != std::string::npos;
        });
  });
  body();
  CHECK(kill(pid, SIGCONT) == 0);
}

Grant::Grant(Endpoint& endpoint, fi_addr_t peer) {
  const std::string reason = endpoint.path(peer).reason;
  CHECK_HAS(reason, "bytes inline");
  has_inline = reason.find(" 0 bytes inline") == std::string::npos;
  has_windows = reason.find("no memory windows") == std::string::npos;
}

uint64_t path_counter(const Endpoint& endpoint, const std::string& suffix) {
  return endpoint.counter(tested_transport + "_" + suffix);
}

uint64_t direct_bytes(const Endpoint& endpoint) {
  return endpoint.counter("shm_single_copy_bytes") + endpoint.counter("verbs_rdma_read_bytes") +
         endpoint.counter("verbs_rdma_write_bytes") + endpoint.counter("tcp_direct_bytes");
}

void greet(Endpoint& endpoint, fi_addr_t peer) {
  constexpr uint64_t kGreeting = 0x4e110;
  char letter = 'k';
  endpoint.send_now(peer, &letter, 1, kGreeting);
  endpoint.receive_now(peer, &letter, 1, kGreeting);
}

Options with_auth_key(const char* key, Options options) {
  options.adjust_hints = [key, adjust = options.adjust_hints](fi_info& hints) {
    if (adjust) adjust(hints);
    if (key == nullptr) return;
    hints.ep_attr->auth_key = reinterpret_cast<uint8_t*>(strdup(key));
    hints.ep_attr->auth_key_size = std::strlen(key);
  };
  return options;
}

unsigned some_user() { return first_user; }

// Below the ports that the kernel hands out.
std::string free_service() { return std::to_string(20000 + claim_number("port", 10000)); }

void expect_failure(Endpoint& endpoint, fi_addr_t peer, int error, const char* text) {
  Request request;
  endpoint.send(peer, nullptr, 0, 0, request);
  CHECK_EQ(endpoint.outcome(request), error);
  CHECK_HAS(request.error_text, text);
  CHECK_EQ(endpoint.path(peer).path, FI_KEEL_PATH_FAILED);
}

std::string text_of(const Endpoint& endpoint, const Name& name) {
  char text[256];
  size_t size = sizeof text;
  return fi_av_straddr(endpoint.vector(), &name, text, &size);
}

// In the address's text, the port is the field before the IP addresses.
uint16_t port_of(const Endpoint& endpoint) {
  const std::string text = text_of(endpoint, endpoint.name());
  return static_cast<uint16_t>(std::stoul(text.substr(text.rfind('/', text.rfind('/') - 1) + 1)));
}

fi_addr_t insert_text(const Endpoint& endpoint, const std::string& node, const char* service) {
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  CHECK_EQ(fi_av_insertsvc(endpoint.vector(), node.c_str(), service, &peer, 0, nullptr), 1);
  return peer;
}

fi_addr_t insert_other_node(const Endpoint& endpoint) {
  return insert_text(endpoint, "fi_keel://5/3/1234/5678/9/127.0.0.1");
}

void limit_memlock(size_t bytes) {
  const rlimit limit{bytes, bytes};
  CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
  become_user(some_user());
}

void poll_for(Endpoint& endpoint, std::chrono::milliseconds time) {
  for (const auto end = Clock::now() + time; Clock::now() < end;) endpoint.poll();
}

HugeBuffer::HugeBuffer(size_t length)
    : data(static_cast<std::byte*>(
          mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
      size(length) {
  CHECK(data != MAP_FAILED);
  madvise(data, size, MADV_HUGEPAGE);
}

HugeBuffer::~HugeBuffer() { munmap(data, size); }

Shared::Shared(Rank& rank, Endpoint& endpoint, size_t size, uint64_t seed, uint64_t access)
    : bytes(size, seed) {
  Window own{};
  region = endpoint.open_region(bytes.data(), size, access, own);
  windows = rank.gather(own);
}

Owned<fid_cntr> open_counter(const Endpoint& endpoint, fi_wait_obj wait_object) {
  fi_cntr_attr attributes{};
  attributes.wait_obj = wait_object;
  return opened<fid_cntr>("fi_cntr_open", [&](fid_cntr** counter) {
    return fi_cntr_open(endpoint.domain(), &attributes, counter, nullptr);
  });
}

void send_with(Endpoint& endpoint, fi_addr_t to, const void* data, size_t size, uint64_t tag,
               Request& request, uint64_t flags) {
  const iovec part{const_cast<void*>(data), size};
  const fi_msg_tagged message{&part, nullptr, 1, to, tag, 0, &request, 0};
  endpoint.start("fi_tsendmsg", request,
                 [&] { return fi_tsendmsg(endpoint.get(), &message, flags); });
}

void probe(Endpoint& endpoint, fi_addr_t from, uint64_t tag, Request& request, uint64_t flags) {
  const fi_msg_tagged message{nullptr, nullptr, 0, from, tag, 0, &request, 0};
  Patience patience("a message to probe");
  do {
    patience.spend();
    endpoint.start("fi_trecvmsg", request,
                   [&] { return fi_trecvmsg(endpoint.get(), &message, FI_PEEK | flags); });
  } while (endpoint.outcome(request) == FI_ENOMSG);
  CHECK_EQ(request.error, 0);
}

Traffic::Traffic(Rank& rank, Endpoint& endpoint, size_t largest)
    : endpoint_(endpoint),
      self_(rank.index),
      largest_(largest),
      readable_(rank, endpoint, largest, 100 + rank.index),
      writable_(rank, endpoint, largest, 0),
      sum_(rank, endpoint, 8, 0) {}

void Traffic::round(const std::function<void()>& meanwhile) {
  const size_t peer = 1 - self_;
  const size_t sizes[] = {8, 5 * kKiB, largest_, 100, largest_ / 3};
  const size_t size = sizes[rounds_ % std::size(sizes)];
  const auto seed = [&](size_t sender, size_t index) { return (rounds_ * 8 + index) * 2 + sender; };
  std::deque<Request> requests;
  const auto wait_for_all = [&] {
    try {
      for (Patience patience("a round"); !std::ranges::all_of(requests, &Request::done);
           patience.check_clock())
        meanwhile(), endpoint_.poll();
    } catch (const Failure&) {
      // These tests capture the standard error.
      std::printf("%s\n%s\n", keel_info(std::to_string(getpid())).c_str(),
                  endpoint_.path(peer).reason);
      std::fflush(stdout);
      throw;
    }
    for (Request& request : requests) endpoint_.wait(request);
  };
  std::deque<Bytes> out;
  std::deque<Bytes> in;
  // They share a tag, so that a message that is lost, repeated or late meets the wrong receive.
  for (const size_t each : sizes) {
    endpoint_.send(peer, out.emplace_back(each, seed(self_, in.size())).data(), each, 0,
                   requests.emplace_back());
    endpoint_.receive(peer, in.emplace_back(each, 0).data(), each, 0, requests.emplace_back());
  }
  const Bytes put(size, seed(self_, 7));
  Bytes got(size, 0);
  const uint64_t one = 1;
  uint64_t before = 0;
  endpoint_.write(peer, put.data(), size, writable_.at(peer), requests.emplace_back());
  endpoint_.read(peer, got.data(), size, readable_.at(peer), requests.emplace_back());
  endpoint_.fetch_add(peer, one, before, sum_.at(peer), requests.emplace_back());
  wait_for_all();
  for (size_t index = 0; index < in.size(); ++index) CHECK(in[index].has(seed(peer, index)));
  CHECK(got.has(100 + peer) && before == pattern_word(0, 0) + rounds_);
  // Once to say that the put has landed, and once that it has been checked.
  for (const uint64_t tag : {1, 2}) {
    endpoint_.send(peer, nullptr, 0, tag, requests.emplace_back());
    endpoint_.receive(peer, nullptr, 0, tag, requests.emplace_back());
    wait_for_all();
    CHECK(tag == 2 || has_pattern(writable_.bytes.data(), size, seed(peer, 7)));
  }
  ++rounds_;
}

void break_links() {
#if KEEL_HAVE_VERBS
  if (on_verbs()) return fail_queue_pairs();
#endif
  // List them first: keel's thread may reconnect after a reset, and the scan would break that too.
  std::vector<int> connections;
  for (int descriptor = 0; descriptor < 256; ++descriptor) {
    tcp_info facts{};
    socklen_t size = sizeof facts;
    if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &facts, &size) == 0 &&
        facts.tcpi_state == TCP_ESTABLISHED)
      connections.push_back(descriptor);
  }
  const sockaddr nowhere{AF_UNSPEC, {}};
  for (const int each : connections) std::ignore = connect(each, &nowhere, sizeof nowhere);
}

void with_network(const std::string& change, const std::string& undo,
                  const std::function<void()>& body) {
  shell(change);
  const std::string problem = thrown_by(body);
  shell(undo);
  CHECK_EQ(problem, "");
}

std::string keel_info(const std::string& whom, const char* option, uid_t user) {
  std::vector<std::string> arguments{"--inspect", whom};
  if (option != nullptr) arguments.emplace_back(option);
  return run_keel_info(arguments, user);
}

std::string run_keel_info(const std::vector<std::string>& given, uid_t user) {
  std::vector<const char*> arguments{"keel-info"};
  for (const std::string& each : given) arguments.push_back(each.c_str());
  arguments.push_back(nullptr);
  const std::string tool = std::filesystem::path(own_path()).replace_filename("keel-info");
  const CapturedErrors output;
  const pid_t child = fork();
  if (child == 0) {
    const int program = open(tool.c_str(), O_PATH);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    if (user != 0) become_user(user);
    alarm(60);
    fexecve(program, const_cast<char**>(arguments.data()), environ);
    _exit(127);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return output.text() + "status " + std::to_string(WEXITSTATUS(status));
}

std::string peer_name(const Rank& rank, size_t other) {
  return "peer " + std::to_string(other) + " (pid " + std::to_string(rank.pid_of(other)) + " on " +
         host_name() + ")";
}

void with_second_ports(const std::function<void()>& body) {
  with_network(
      "ip link add spare0 type veth peer name spare1 && for n in 0 1; do "
      "ip address add 198.51.100.$((n + 1))/24 dev spare$n && ip link set spare$n mtu 9000 up && "
      "rdma link add rxe$((n + 2)) type rxe netdev spare$n; done && "
      "timeout 20 sh -c 'until [ $(rdma link | grep -c ACTIVE) = 4 ]; do sleep 0.1; done'",
      "rdma link delete rxe2 && rdma link delete rxe3 && ip link delete spare0", body);
}

uint64_t device_counter(const std::string& name) {
  uint64_t sum = 0;
  for (const std::string device : {"rxe0", "rxe1"})
    sum +=
        std::stoull(read_file("/sys/class/infiniband/" + device + "/ports/1/hw_counters/" + name));
  return sum;
}

size_t times_in(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

void repeat_until(Rank& rank, const char* what, const std::function<void()>& step,
                  const std::function<bool()>& holds) {
  for (Patience patience(what);; patience.check_clock()) {
    step();
    const std::vector<int> there = rank.gather(holds() ? 1 : 0);
    if (there[0] != 0 && there[1] != 0) return;
  }
}

void doze_until(Endpoint& endpoint, const std::function<bool()>& condition) {
  for (Patience patience("a condition"); !condition(); endpoint.poll(), patience.check_clock())
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

void await_line(Endpoint& endpoint, const CapturedErrors& said, const std::string& text) {
  const std::string what = "a line with \"" + text + "\", after: " + said.text();
  for (Patience patience(what.c_str()); said.text().find(text) == std::string::npos;
       patience.check_clock())
    endpoint.poll();
}

void pass(Rank& rank, Endpoint& endpoint, void* data, size_t size, uint64_t seed) {
  if (rank.index == 0) fill_pattern(data, size, seed);
  rank.index == 0 ? endpoint.send_now(1, data, size) : endpoint.receive_now(0, data, size);
  CHECK(has_pattern(data, size, seed));
}

void exercise(Endpoint& endpoint, fi_addr_t peer, size_t large_size) {
  for (const size_t size : {size_t{8}, large_size}) {
    Bytes out(size, 1);
    Bytes in(size, 0);
    Request request;
    endpoint.receive(peer, in.data(), size, 0, request);
    endpoint.send_now(peer, out.data(), size);
    endpoint.wait(request);
    CHECK(in.has(1));

    Bytes exposed(size, 2);
    Window own{};
    Window theirs{};
    const auto region =
        endpoint.open_region(exposed.data(), size, FI_REMOTE_READ | FI_REMOTE_WRITE, own);
    endpoint.send_now(peer, &own, sizeof own);
    endpoint.receive_now(peer, &theirs, sizeof theirs);
    endpoint.read(peer, in.data(), size, theirs, request);
    endpoint.wait(request);
    CHECK(in.has(2));
    endpoint.write(peer, out.data(), size, theirs, request);
    endpoint.wait(request);
    const uint64_t nothing = 0;
    uint64_t fetched = 0;
    endpoint.fetch_add(peer, nothing, fetched, theirs, request);
    endpoint.wait(request);
    CHECK_EQ(fetched, pattern_word(1, 0));
    greet(endpoint, peer);
    CHECK(exposed.has(1));
  }
}

}  // namespace keel::test

int main(int argc, char** argv) try {
  using namespace keel::test;
  const std::string wanted = argc > 1 ? argv[1] : "shm";
  unsigned groups = 0;
  unsigned group = 1;
  for (const char* name : {"shm", "long", "containers", "verbs", "disposable", "tcp", "hosts",
                           "imitated", "memcheck"}) {
    if (wanted.find(name) != std::string::npos) groups |= group;
    group <<= 1;
  }
  tested_transport = (groups & (kVerbs | kDisposable | kImitated)) != 0 ? "verbs"
                     : (groups & (kTcp | kHosts)) != 0                  ? "tcp"
                                                                        : "shm";
  offer_own_provider();
  setenv("FI_PROVIDER", "keel", 0);
  // Loading the providers once here spares every rank from doing it.
  fi_info* info = nullptr;
  if (fi_getinfo(api_version(), nullptr, nullptr, 0, nullptr, &info) != 0) {
    std::fputs("keel does not load\n", stderr);
    return 1;
  }
  fi_freeinfo(info);
  first_user = 12000 + kUsers * claim_number("user", 3000);
  return run_selected(wanted.c_str(), {groups, std::span(argv, argc).subspan(std::min(argc, 2))});
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}

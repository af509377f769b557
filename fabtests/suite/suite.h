// What the many-process tests share. They reach keel through the public interface alone.
#pragma once

#include <cstdlib>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "client/job.h"
#include "client/pattern.h"
#include "fabtests/harness/nic.h"
#include "fabtests/harness/runner.h"
#include "fabtests/harness/sandbox.h"

namespace keel::test {

using namespace client;

enum Groups : unsigned {
  // Shared memory, with no privilege and in seconds: what `make check` runs.
  kShm = 1,
  // Shared memory, at a larger scale.
  kLong = 2,
  // Needs user namespaces, and root to be two users.
  kContainers = 4,
  kVerbs = 8,
  // Changes kernel settings and network links, so only for a throw-away machine.
  kDisposable = 16,
  // Over loopback.
  kTcp = 32,
  // Hosts made of network namespaces, which needs user namespaces and iproute2.
  kHosts = 64,
  // Verbs on soft RoCE, made to act like other devices and to fail as they do.
  kImitated = 128,
  // Shared memory, under valgrind.
  kMemcheck = 256,
  kAll = kShm | kVerbs | kTcp,
};

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
// The first of kUsers user ids that no other run uses.
constexpr unsigned kUsers = 16;
unsigned some_user();

bool on_verbs();
bool on_tcp();
inline bool on_shm() { return !on_verbs() && !on_tcp(); }
// Whether the path is that of the transport under test, if that crosses a network.
inline bool is_remote_path(fi_keel_path path) {
  return path == (on_tcp() ? FI_KEEL_PATH_TCP : FI_KEEL_PATH_VERBS);
}
// A size that is large for the transport under test; the emulated device is slow.
inline size_t large(size_t for_shm, size_t for_verbs) { return on_verbs() ? for_verbs : for_shm; }
// A count that a sanitizer's slow polls would make take a minute.
size_t unless_sanitized(size_t usual, size_t sanitized);

void choose_transport(size_t rank);
// Starts processes that use the transport under test, each on its own device if there are two.
void run(size_t ranks, const std::function<void(Rank&)>& body);
// The same, with joined endpoints that stay open until all are finished.
void run(size_t ranks, const Options& options, const std::function<void(Rank&, Endpoint&)>& body);
inline void run_pair(const std::function<void(Rank&, Endpoint&)>& body) { run(2, {}, body); }

// An environment variable, for the jobs that are run while this exists.
class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) before_ = old;
    setenv(name, value, 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* const name_;
  std::optional<std::string> before_;
};
// For a test that needs a rank which does not poll to stay silent.
inline Setting no_async_progress() { return {"FI_KEEL_ASYNC_PROGRESS", "off"}; }
// Large transfers go in packets, in the jobs that are run while this exists.
class Pipelining {
 public:
  Pipelining() { nic.fork_moves_pages = true; }
  Pipelining(const Pipelining&) = delete;
  Pipelining& operator=(const Pipelining&) = delete;
  ~Pipelining() { nic.fork_moves_pages = false; }

 private:
  const Setting single_copy_{"FI_KEEL_SINGLE_COPY", "disabled"};
};

Options with_mr_mode(int mode);
// Of a server: an endpoint with a socket address.
Options serving(Options options = {});
// Null means none.
Options with_auth_key(const char* key, Options options = {});
// A port that no other test uses, of this run or another.
std::string free_service();
// Runs `body` while the rank's waits do not poll.
void while_computing(Rank& rank, const std::function<void()>& body);
// Runs `body` while the other rank's process is stopped.
void while_stopped(Rank& rank, size_t other, const std::function<void()>& body);

void run_pair_with(const char* setting, const char* value,
                   const std::function<void(Rank&, Endpoint&)>& body);

// The counter that has this suffix for the transport under test, such as "eager_bytes".
uint64_t path_counter(const Endpoint& endpoint, const std::string& suffix);
// Bytes that this side moved with no copy between the two buffers.
uint64_t direct_bytes(const Endpoint& endpoint);
// Sends a message each way between two ranks, so that their link is up.
void greet(Endpoint& endpoint, fi_addr_t peer);
// A first message to the peer must fail in this way.
void expect_failure(Endpoint& endpoint, fi_addr_t peer, int error, const char* text);
// As fi_av_straddr gives it.
std::string text_of(const Endpoint& endpoint, const Name& name);
uint16_t port_of(const Endpoint& endpoint);
// By fi_av_insertsvc, which must succeed.
fi_addr_t insert_text(const Endpoint& endpoint, const std::string& node,
                      const char* service = nullptr);
// An address as another node would make it, for tests in which nothing is sent to it.
fi_addr_t insert_other_node(const Endpoint& endpoint);
// Also gives up root, whom the limit does not bind.
void limit_memlock(size_t bytes);
// Keeps polling, to show that something does not happen.
void poll_for(Endpoint& endpoint, std::chrono::milliseconds time);

// A monitor as an application would write one: it knows of changes because it makes them.
struct OwnMonitor {
  static OwnMonitor& of(fid_mem_monitor* hooks) {
    auto& monitor = *reinterpret_cast<OwnMonitor*>(hooks);
    if (std::this_thread::get_id() != monitor.owner) monitor.was_called_elsewhere = true;
    return monitor;
  }

  OwnMonitor() = default;
  OwnMonitor(const OwnMonitor&) = delete;
  OwnMonitor& operator=(const OwnMonitor&) = delete;
  ~OwnMonitor() {
    if (running != 0) fi_close(&hooks.fid);
  }

  fid_mem_monitor hooks{{FI_CLASS_MEM_MONITOR, nullptr, nullptr}, &table, nullptr};
  fi_ops_mem_monitor table{
      sizeof table,
      [](fid_mem_monitor* self) { return ++of(self).running, 0; },
      [](fid_mem_monitor* self) { --of(self).running; },
      [](fid_mem_monitor* self, const void*, size_t) { return ++of(self).subscriptions, 0; },
      [](fid_mem_monitor* self, const void*, size_t) { --of(self).subscriptions; },
      [](fid_mem_monitor* self, const void*, size_t) { return of(self), true; }};
  int running = 0;
  int subscriptions = 0;
  std::thread::id owner = std::this_thread::get_id();
  bool was_called_elsewhere = false;
};
// What the verbs link to that peer has got from its device.
struct Grant {
  Grant(Endpoint& endpoint, fi_addr_t peer);

  bool has_inline;
  bool has_windows;
};

struct Bytes : std::vector<std::byte> {
  Bytes(size_t size, uint64_t seed) : vector(size) { fill_pattern(data(), size, seed); }
  bool has(uint64_t seed) const { return has_pattern(data(), size(), seed); }
};

// Untouched private memory, in huge pages where the kernel has them.
struct HugeBuffer {
  explicit HugeBuffer(size_t length);
  HugeBuffer(const HugeBuffer&) = delete;
  HugeBuffer& operator=(const HugeBuffer&) = delete;
  ~HugeBuffer();

  std::byte* data;
  size_t size;
};

// A region of each rank's, which the others know how to reach.
struct Shared {
  Shared(Rank& rank, Endpoint& endpoint, size_t size, uint64_t seed,
         uint64_t access = FI_REMOTE_READ | FI_REMOTE_WRITE);
  Window at(size_t rank, size_t offset = 0) const {
    return {windows[rank].address + offset, windows[rank].key};
  }

  Bytes bytes;
  Owned<fid_mr> region;
  std::vector<Window> windows;
};

Owned<fid_cntr> open_counter(const Endpoint& endpoint, fi_wait_obj wait_object = FI_WAIT_UNSPEC);
void send_with(Endpoint& endpoint, fi_addr_t to, const void* data, size_t size, uint64_t tag,
               Request& request, uint64_t flags);
// Peeks until there is a match.
void probe(Endpoint& endpoint, fi_addr_t from, uint64_t tag, Request& request, uint64_t flags = 0);
// Both ranks of a pair send, put, get and add at once, in several sizes, and check every byte.
// `meanwhile` is called at each poll.
class Traffic {
 public:
  Traffic(Rank& rank, Endpoint& endpoint, size_t largest);
  void round(const std::function<void()>& meanwhile = [] {});

 private:
  Endpoint& endpoint_;
  const size_t self_;
  const size_t largest_;
  const Shared readable_;
  Shared writable_;
  Shared sum_;
  uint64_t rounds_ = 0;
};

// Resets this process's TCP connections, or puts its queue pairs in the error state.
void break_links();
// Runs `undo` even if the body fails.
void with_network(const std::string& change, const std::string& undo,
                  const std::function<void()>& body);
// Adds rxe2 and rxe3, on the interfaces spare0 and spare1.
void with_second_ports(const std::function<void()>& body);
// Returns keel-info's output and exit status. It is run by descriptor, because `user` may have no
// access to its directory.
std::string run_keel_info(const std::vector<std::string>& arguments, uid_t user = 0);
// The same with --inspect.
std::string keel_info(const std::string& whom, const char* option = nullptr, uid_t user = 0);
// As keel names another rank of this host once they have met, if no launcher has given ranks.
std::string peer_name(const Rank& rank, size_t other);
// A hardware counter, summed over rxe0 and rxe1.
uint64_t device_counter(const std::string& name);
size_t times_in(const std::string& text, const std::string& part);
// Both ranks of a pair repeat `step` until `holds` is true for both.
void repeat_until(Rank& rank, const char* what, const std::function<void()>& step,
                  const std::function<bool()>& holds);
// Sleeps between polls, so that tests which wait side by side leave the cores free.
void doze_until(Endpoint& endpoint, const std::function<bool()>& condition);
// Polls until `text` is printed. The progress thread leaves its lines for the application's next
// poll to print.
void await_line(Endpoint& endpoint, const CapturedErrors& said, const std::string& text);

// Rank 0 sends new content from `data`, and rank 1 receives into its own.
void pass(Rank& rank, Endpoint& endpoint, void* data, size_t size, uint64_t seed);
// Tagged messages both ways, RMA read and write and an atomic, small and large, with one peer.
void exercise(Endpoint& endpoint, fi_addr_t peer, size_t large_size);

}  // namespace keel::test

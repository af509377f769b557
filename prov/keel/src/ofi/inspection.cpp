#include "ofi/inspection.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cinttypes>

#include "base/per_process.h"
#include "base/unix_socket.h"
#include "ofi/snapshot.h"

namespace keel::ofi {
namespace {

// Anyone can call, and must not be able to keep the worker from its work.
constexpr int kCallsPerTurn = 4;

}  // namespace

// A process that hangs for lack of descriptors must still be able to answer. Its endpoints share
// one, which goes with the last of them.
class SpareDescriptor {
 public:
  static std::shared_ptr<SpareDescriptor> of_process() {
    struct Current {
      std::mutex mutex;
      std::weak_ptr<SpareDescriptor> spare;
    };
    auto& current = per_process<Current>();
    const std::lock_guard guard(current.mutex);
    auto spare = current.spare.lock();
    if (!spare) current.spare = spare = std::make_shared<SpareDescriptor>();
    return spare;
  }

  // `use` runs with one more descriptor free, unless another thread takes it first.
  bool lend(auto use) {
    const std::lock_guard guard(mutex_);
    descriptor_.reset();
    const bool result = use();
    descriptor_ = take();
    return result;
  }

 private:
  static UniqueFd take() { return UniqueFd(eventfd(0, EFD_CLOEXEC)); }

  // It is taken under a worker's lock, and no other worker's is taken under it.
  std::mutex mutex_;
  UniqueFd descriptor_ = take();
};

Inspection::Inspection(core::Worker& worker, const core::Resources& resources) noexcept
    : worker_(worker), resources_(resources) {
  listen();
}

void Inspection::listen() noexcept {
  try {
    spare_ = SpareDescriptor::of_process();
    UniqueFd socket = open_unix_socket(SOCK_STREAM);
    const SocketName name(
        format("%s%d-%016" PRIx64, kInspectionPrefix, getpid(), worker_.address().id));
    if (const int failure = name.bind(socket)) throw system_error("bind", failure);
    checked(::listen(socket.get(), kCallsPerTurn), "listen");
    worker_.answer_on(socket.get(), [this] { answer_calls(); });
    listener_ = std::move(socket);
  } catch (...) {
    const Error error = current_error();
    log::info([&] { return "keel-info cannot inspect this endpoint: " + error.text(); });
  }
}

void Inspection::answer_calls() noexcept {
  pollfd waiting{listener_.get(), POLLIN, 0};
  for (int calls = 0; calls < kCallsPerTurn && poll(&waiting, 1, 0) > 0; ++calls) {
    if (answer_call() || spare_->lend([this] { return answer_call(); })) continue;
    // The call would wake us for ever. A new socket has none.
    listener_.reset();
    return listen();
  }
}

// A snapshot is small enough for a socket's buffer, so this never waits.
bool Inspection::answer_call() const noexcept {
  const UniqueFd caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!caller) return false;
  const uid_t user = credentials_of(caller).uid;
  const bool is_allowed = user == 0 || is_surely_own_user(user);
  try {
    const std::string text = is_allowed ? snapshot_of(worker_, resources_, who_) : "{}";
    send(caller.get(), text.data(), text.size(), MSG_NOSIGNAL);
  } catch (...) {
    // The caller sees the connection end.
  }
  return true;
}

}  // namespace keel::ofi

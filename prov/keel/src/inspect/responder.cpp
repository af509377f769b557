#include "inspect/responder.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cinttypes>

#include "base/per_process.h"
#include "base/unix_socket.h"
#include "inspect/collect.h"
#include "inspect/snapshot.h"

namespace keel::inspect {
namespace {

// Anyone can connect, and must not be able to keep the worker from its work.
constexpr int kAskersPerTurn = 4;
constexpr size_t kMostAskers = 8;

}  // namespace

// What the responders of a process share. It goes with the last of them.
class Neighbours {
 public:
  static std::shared_ptr<Neighbours> of_process() {
    struct Current {
      std::mutex mutex;
      std::weak_ptr<Neighbours> neighbours;
    };
    auto& current = per_process<Current>();
    const std::lock_guard guard(current.mutex);
    auto neighbours = current.neighbours.lock();
    if (!neighbours) current.neighbours = neighbours = std::make_shared<Neighbours>();
    return neighbours;
  }

  void add(const core::Worker& worker) {
    const std::lock_guard guard(mutex_);
    endpoints_.try_emplace(&worker, worker.address(), worker.auth_key());
  }
  void remove(const core::Worker& worker) {
    const std::lock_guard guard(mutex_);
    endpoints_.erase(&worker);
  }
  // One with another auth_key is of another job.
  void add_contacts(const core::Worker& worker, std::vector<Contact>& contacts) {
    const std::lock_guard guard(mutex_);
    for (const auto& [other, endpoint] : endpoints_)
      if (other != &worker && endpoint.second.matches(worker.auth_key()))
        contacts.push_back(Contact::of(endpoint.first, worker.address(), worker.auth_key()));
  }

  // A process that hangs for lack of descriptors must still be able to answer. `use` runs with one
  // more free, unless another thread takes it first.
  bool lend_descriptor(auto use) {
    const std::lock_guard guard(mutex_);
    spare_.reset();
    return use();
  }
  void regain_descriptor() {
    const std::lock_guard guard(mutex_);
    if (!spare_) spare_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
  }

  const uint64_t process = random_id();

 private:
  // It is taken under a worker's lock, and no other lock is taken under it.
  std::mutex mutex_;
  std::map<const core::Worker*, std::pair<Address, AuthKey>> endpoints_;
  UniqueFd spare_;
};

Responder::Responder(core::Worker& worker, const core::Resources& resources, Mpi mpi) noexcept
    : worker_(worker), resources_(resources), mpi_(mpi) {
  listen();
}

Responder::~Responder() {
  worker_.set_inspector(nullptr);
  if (neighbours_) neighbours_->remove(worker_);
}

void Responder::listen() noexcept {
  try {
    neighbours_ = Neighbours::of_process();
    neighbours_->add(worker_);
    worker_.set_inspector(this);
    UniqueFd socket = open_unix_socket(SOCK_STREAM);
    const SocketName name(
        format("%s%d-%016" PRIx64, kInspectionPrefix, getpid(), worker_.address().id));
    if (const int failure = name.bind(socket)) throw system_error("bind", failure);
    checked(::listen(socket.get(), kAskersPerTurn), "listen");
    worker_.urgent_events().add(socket.get());
    listener_ = std::move(socket);
    neighbours_->regain_descriptor();
  } catch (...) {
    const Error error = current_error();
    log::info([&] { return "keel-info cannot inspect this endpoint: " + error.text(); });
  }
}

void Responder::handle_events() noexcept {
  const auto serve_all = [this] {
    for (auto each = askers_.begin(); each != askers_.end();)
      if (const auto asker = each++; !serve(*asker)) drop(asker);
  };
  serve_all();
  pollfd waiting{listener_.get(), POLLIN, 0};
  for (int count = 0; count < kAskersPerTurn && poll(&waiting, 1, 0) > 0; ++count) {
    const bool has_accepted = accept() || neighbours_->lend_descriptor([this] { return accept(); });
    serve_all();
    neighbours_->regain_descriptor();
    if (has_accepted) continue;
    // The connection would wake us for ever. A new socket has none.
    listener_.reset();
    return listen();
  }
}

bool Responder::accept() noexcept {
  UniqueFd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) return false;
  try {
    if (const uid_t user = credentials_of(socket).uid; user == 0 || is_surely_own_user(user)) {
      add({std::move(socket)});
    } else {
      send(socket.get(), kUserRefusal.data(), kUserRefusal.size(), MSG_NOSIGNAL);
    }
  } catch (const std::bad_alloc&) {
    // The asker sees the connection end.
  }
  return true;
}

Refusal Responder::take_question(std::span<const std::byte> question, UniqueFd& socket) {
  Asker asker{.socket = {}, .heard = sizeof(Question), .key = Digest()};
  std::memcpy(static_cast<void*>(&asker.question), question.data(), sizeof(Question));
  const Refusal refusal = asker.question.check(worker_.address(), worker_.auth_key(), *asker.key);
  if (refusal != Refusal::none) return refusal;
  asker.socket = std::move(socket);
  add(std::move(asker));
  // The transport is in the middle of a poll, so the answer waits for `handle_events`.
  Asker& added = askers_.back();
  worker_.urgent_events().add(added.socket.get());
  worker_.urgent_events().change(added.socket.get(), EPOLLOUT, 0);
  added.is_watched = true;
  return Refusal::none;
}

void Responder::add(Asker asker) {
  askers_.push_back(std::move(asker));
  if (askers_.size() <= kMostAskers) return;
  worker_.urgent_events().remove(askers_.front().socket.get());
  askers_.pop_front();
}

// Closing is not enough while a child that has yet to exec shares the descriptor.
void Responder::drop(std::list<Asker>::iterator asker) noexcept {
  if (asker->is_watched) worker_.urgent_events().remove(asker->socket.get());
  askers_.erase(asker);
  neighbours_->regain_descriptor();
}

bool Responder::serve(Asker& asker) noexcept try {
  const int socket = asker.socket.get();
  // Returns false if the connection has ended.
  const auto advance = [](size_t& done, ssize_t moved) {
    done += static_cast<size_t>(std::max<ssize_t>(moved, 0));
    return moved > 0 || (moved < 0 && errno == EAGAIN);
  };
  if (auto* bytes = reinterpret_cast<char*>(&asker.question);
      asker.heard < sizeof(Question) &&
      !advance(asker.heard, recv(socket, bytes + asker.heard, sizeof(Question) - asker.heard, 0)))
    return false;
  if (asker.heard == sizeof(Question)) {
    if (asker.answer.empty())
      asker.answer = asker.key ? seal_answer(answer(asker.question), asker.question, *asker.key)
                               : answer(asker.question);
    const std::string_view rest = std::string_view(asker.answer).substr(asker.sent);
    if (!advance(asker.sent, send(socket, rest.data(), rest.size(), MSG_NOSIGNAL)) ||
        asker.sent == asker.answer.size())
      return false;
  }
  if (!std::exchange(asker.is_watched, true)) worker_.urgent_events().add(socket);
  worker_.urgent_events().change(socket, asker.answer.empty() ? EPOLLIN : EPOLLOUT, 0);
  return true;
} catch (...) {
  return false;
}

// A snapshot names its version, so it also answers a question of another version.
std::string Responder::answer(const Question& question) {
  if (question.topic != Question::Topic::status || question.version != kProtocolVersion)
    return snapshot_of(worker_, resources_, who_, mpi_);
  worker_.start_wait_meter();
  Status status = collect_status(worker_, question);
  Status::Summary& own = status.summary;
  own.process = neighbours_->process;
  std::copy_n(who_.host, own.host.size() - 1, own.host.begin());
  own.pid = who_.pid;
  own.rank = who_.rank ? static_cast<int32_t>(*who_.rank) : -1;
  own.ranks = who_.ranks ? static_cast<int32_t>(*who_.ranks) : -1;
  own.mpi = mpi_;
  neighbours_->add_contacts(worker_, status.contacts);
  return status.encode();
}

}  // namespace keel::inspect

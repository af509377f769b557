#include "transport/shm/bootstrap.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cinttypes>
#include <cstring>
#include <fstream>
#include <memory>

#include "base/log.h"
#include "base/settings.h"
#include "base/shortage.h"
#include "base/unix_socket.h"
#include "transport/shm/identity.h"

namespace keel::shm {
namespace {

constexpr std::string_view kPrefix = "keel-";
constexpr size_t kIdDigits = 16;
// In seconds. While other endpoints live, a dead endpoint's socket file stays this long, so that
// they can tell that it died and did not close.
constexpr time_t kEvidenceLifetime = 60;

UniqueFd open_socket(int type = SOCK_SEQPACKET) { return open_unix_socket(type); }

std::string service_name(uint16_t port) { return format("@%sservice-%u", kPrefix.data(), port); }

Pending identify(UniqueFd socket, Route route) {
  const ucred other = credentials_of(socket);
  return {std::move(socket), route, other.pid, other.uid};
}

// A live socket refuses a connection from a socket of another type with EPROTOTYPE, and queues
// nothing.
constexpr int kProbeType = SOCK_DGRAM;

}  // namespace

Bootstrap::Bootstrap(uint64_t id, std::string directory, bool open_to_all, EventSet& events)
    : id_(id), directory_(std::move(directory)), events_(events) {
  listen(name_of(id, Route::network_namespace), Route::network_namespace);
  try {
    remove_stale_files();
    listen_in_directory(open_to_all);
  } catch (const Error& error) {
    const std::string text =
        format("cannot meet peers in %s: %s", directory_.c_str(), error.what());
    // Going on without the directory would cut off some peers for good.
    if (is_shortage(error) && error.code() != ENOSPC) throw;
    if (directory_ != Settings().shm_dir) throw Error(error.code(), "FI_KEEL_SHM_DIR: " + text);
    log::info(text + "; only peers in this network namespace can use shared memory");
  }
}

Bootstrap::~Bootstrap() {
  if (in_directory_) unlink(name_of(id_, Route::directory).c_str());
  for (const Listener& listener : listeners_) events_.remove(listener.socket.get());
}

std::string Bootstrap::name_of(uint64_t id, Route route) const {
  const std::string place = route == Route::directory ? directory_ + "/" : "@";
  return place + format("%s%016" PRIx64, kPrefix.data(), id);
}

std::string Bootstrap::name_of(const Address& peer, Route route) const {
  return peer.id == 0 ? service_name(peer.port) : name_of(peer.id, route);
}

void Bootstrap::listen(const std::string& name, Route route) {
  UniqueFd socket = open_socket();
  if (!socket) throw system_error("create a Unix socket");
  // A file takes this mode, which marks it as unfinished for remove_stale_files.
  fchmod(socket.get(), 0);
  if (const int failure = SocketName(name).bind(socket))
    throw system_error(("bind " + name).c_str(), failure);
  checked(::listen(socket.get(), SOMAXCONN), "listen on a Unix socket");
  events_.add(socket.get());
  listeners_.push_back({std::move(socket), route});
}

void Bootstrap::listen_in_directory(bool open_to_all) {
  const std::string path = name_of(id_, Route::directory);
  listen(path, Route::directory);
  in_directory_ = true;
  chmod(path.c_str(), open_to_all ? 0666 : 0600);
}

void Bootstrap::listen_as_service(uint16_t port) {
  listen(service_name(port), Route::network_namespace);
}

UniqueFd Bootstrap::claim_service(uint16_t port) {
  UniqueFd socket = open_socket();
  const int failure = SocketName(service_name(port)).bind(socket);
  if (failure == EADDRINUSE)
    throw Error(FI_EADDRINUSE, format("another endpoint on this node has service %u", port));
  // Where such sockets are denied, no other endpoint has the name either.
  if (failure != 0 && is_shortage(Error(failure))) throw system_error("claim a service", failure);
  return socket;
}

bool Bootstrap::is_anothers_service(uint16_t port, uid_t user) {
  const SocketName name(service_name(port));
  const UniqueFd socket = open_socket();
  const int failure = name.connect(socket);
  if (failure == 0) return credentials_of(socket).uid != user;
  if (failure != ECONNREFUSED) throw system_error("connect back to a client", failure);
  // An endpoint that accepts no connections here has only the name.
  return name.bind(socket) == EADDRINUSE;
}

void Bootstrap::remove_stale_files() const {
  // A process that opens many endpoints sweeps the directory at most once a second.
  static std::atomic<uint64_t> last_sweep{0};
  const uint64_t sweep =
      static_cast<uint64_t>(now() / kSecond) << 32 | static_cast<uint32_t>(getpid());
  if (last_sweep.exchange(sweep) == sweep) return;

  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(directory_.c_str()), closedir);
  if (!listing) throw system_error("open the directory");
  std::vector<std::pair<std::string, struct stat>> stale;
  bool has_live_endpoints = false;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string_view name = entry->d_name;
    if (!name.starts_with(kPrefix) || name.size() != kPrefix.size() + kIdDigits) continue;
    const std::string path = directory_ + "/" + entry->d_name;
    struct stat status {};
    if (lstat(path.c_str(), &status) != 0 || !S_ISSOCK(status.st_mode)) continue;
    // bind makes the file before the socket answers to it, so a new file only seems stale.
    const bool unfinished = (status.st_mode & ACCESSPERMS) == 0;
    if (unfinished) {
      if (status.st_mtime + 60 < time(nullptr)) unlink(path.c_str());
    } else if (SocketName(path).connect(open_socket(kProbeType)) == ECONNREFUSED) {
      stale.emplace_back(path, status);
    } else {
      has_live_endpoints = true;
    }
  }
  // The sticky bit marks a file that has been seen stale, and setting it records when.
  for (const auto& [path, status] : stale) {
    const bool is_marked = (status.st_mode & S_ISVTX) != 0;
    if (!has_live_endpoints || (is_marked && status.st_ctime + kEvidenceLifetime < time(nullptr))) {
      unlink(path.c_str());
    } else if (!is_marked) {
      chmod(path.c_str(), status.st_mode | S_ISVTX);
    }
  }
}

bool Bootstrap::accept(Pending& pending) {
  for (const Listener& listener : listeners_) {
    if (UniqueFd socket = accept_or_throw_shortage(listener.socket, "accept a connection")) {
      pending = identify(std::move(socket), listener.route);
      return true;
    }
  }
  return false;
}

Pending Bootstrap::connect(const Address& peer) const {
  for (const Route route : {Route::network_namespace, Route::directory}) {
    // The peer could not connect back through a directory that we are not in.
    if (route == Route::directory && (!in_directory_ || peer.id == 0)) break;
    UniqueFd socket = open_socket();
    const int failure = SocketName(name_of(peer, route)).connect(socket);
    if (failure == 0) return identify(std::move(socket), route);
    if (failure == EACCES) throw Refused(Refusal::other_user);
    if (failure != ECONNREFUSED && failure != ENOENT)
      throw system_error("connect to the peer", failure);
  }
  if (peer.id == 0)
    throw Error(FI_ECONNREFUSED, format("no endpoint on this node has service %u", peer.port));
  throw Error(
      FI_ECONNREFUSED,
      format(peer.node == 0
                 ? "the peer has no socket in this network namespace or in %s (FI_KEEL_SHM_DIR)"
                 : "unless the peer has closed, it shares neither a network namespace nor the "
                   "directory %s (FI_KEEL_SHM_DIR) with this process",
             directory_.c_str()));
}

int Bootstrap::probe(uint64_t id, Route route) const noexcept {
  try {
    const SocketName name(name_of(id, route));
    return name.connect(open_socket(kProbeType));
  } catch (...) {
    return current_error().code();
  }
}

// A peer whose backlog is full (EAGAIN) has been woken already.
bool Bootstrap::wake(const Address& peer, Route route) const noexcept {
  int failure = 0;
  try {
    failure = SocketName(name_of(peer, route)).connect(open_socket());
  } catch (...) {
    failure = current_error().code();
  }
  return failure == EAGAIN || !is_shortage(Error(failure));
}

Presence Bootstrap::presence(uint64_t id, Route route) const noexcept {
  if (route == Route::directory) {
    const int failure = probe(id, route);
    return failure == ECONNREFUSED ? Presence::dead
           : failure == ENOENT     ? Presence::missing
                                   : Presence::listening;
  }
  try {
    // An abstract name is free exactly when its socket has gone.
    const SocketName name(name_of(id, route));
    return name.bind(open_socket()) == 0 ? Presence::dead : Presence::listening;
  } catch (...) {
    return Presence::listening;
  }
}

bool Bootstrap::has_file(uint64_t id) const {
  return in_directory_ && access(name_of(id, Route::directory).c_str(), F_OK) == 0;
}

Fate Bootstrap::fate_of(uint64_t id) const noexcept {
  if (!in_directory_) return Fate::unknown;
  const int failure = probe(id, Route::directory);
  return failure == ENOENT             ? Fate::closed
         : is_shortage(Error(failure)) ? Fate::unknown
                                       : Fate::failed;
}

bool Bootstrap::has_unaccepted_connections() noexcept {
  // The table can be long, so a process reads it once a second. A race only repeats the read.
  static std::atomic<Nanos> next_look{0};
  static std::atomic<bool> found{false};
  if (coarse_now() < next_look.load()) return found.load();
  next_look.store(coarse_now() + kSecond);
  bool any = false;
  try {
    std::ifstream table("/proc/net/unix");
    // A connection has its listener's name, and no inode until it is accepted. An inspection holds
    // no descriptors.
    for (std::string line; !any && std::getline(table, line);) {
      unsigned long inode = 1;
      any = std::sscanf(line.c_str(), "%*s %*s %*s %*s %*s %*s %lu", &inode) == 1 && inode == 0 &&
            line.find(kPrefix) != std::string::npos &&
            line.find(kInspectionPrefix) == std::string::npos;
    }
  } catch (const std::bad_alloc&) {
    return found.load();
  }
  found.store(any);
  return any;
}

}  // namespace keel::shm

#include "transport/shm/handshake.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <cstring>

namespace keel::shm {
namespace {

constexpr size_t kFewestDescriptors = 2;
constexpr size_t kMostDescriptors = 3;

struct SocketMessage {
  SocketMessage(void* data, size_t size) : part{data, size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec part;
  msghdr header{};
  // Room for one descriptor more tells a hello that has too many from a full descriptor table.
  alignas(cmsghdr) char control[CMSG_SPACE((kMostDescriptors + 1) * sizeof(int))] = {};
};

template <class Message>
Message parse(std::span<const std::byte> bytes, const char* what) {
  Message message;
  if (!bytes.empty()) std::memcpy(&message, bytes.data(), std::min(bytes.size(), sizeof message));
  if (message.from.magic == Address::kMagic && message.from.version != kProtocolVersion)
    throw version_mismatch(what, message.from.version);
  if (bytes.size() != sizeof message || message.from.magic != Address::kMagic ||
      message.from.id == 0)
    throw Error(FI_EINVAL, format("%s is malformed", what));
  return message;
}

// The kernel looks for a message and then for a hang-up, and reports the end if both came in
// between. So a result of 0 is trusted only from a second call.
template <class Receive>
ssize_t receive_surely(Receive receive) {
  const ssize_t size = receive();
  return size != 0 ? size : receive();
}

Receipt absence(ssize_t result) {
  return result < 0 && (errno == EAGAIN || errno == EINTR) ? Receipt::not_yet : Receipt::closed;
}

}  // namespace

Digest Challenge::proof(const ProofKey& key, const Address& acceptor, Route route) const {
  struct Covered {
    uint64_t words[4];
    Digest proof;
  };
  return key.proof_of(Covered{{nonce, to != 0 ? acceptor.id : 0, to != 0 ? 0U : acceptor.port,
                               static_cast<uint64_t>(route)},
                              {}});
}

Hello parse_hello(std::span<const std::byte> bytes) {
  return parse<Hello>(bytes, "the peer's hello");
}

Challenge parse_challenge(std::span<const std::byte> bytes) {
  return parse<Challenge>(bytes, "the peer's challenge");
}

Answer parse_answer(std::span<const std::byte> bytes) {
  return parse<Answer>(bytes, "the peer's answer");
}

void send_challenge(int socket, const Challenge& challenge) {
  checked(send(socket, &challenge, sizeof challenge, MSG_NOSIGNAL), "send a challenge");
}

void send_hello(int socket, const Hello& hello, int ring, int shared, int bounce) {
  SocketMessage envelope(const_cast<Hello*>(&hello), sizeof hello);
  const int descriptors[kMostDescriptors] = {ring, shared, bounce};
  const size_t size = (bounce >= 0 ? kMostDescriptors : kFewestDescriptors) * sizeof(int);
  envelope.header.msg_controllen = CMSG_SPACE(size);
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(size);
  std::memcpy(CMSG_DATA(rights), descriptors, size);
  checked(sendmsg(socket, &envelope.header, MSG_NOSIGNAL), "send a hello");
}

void require_room_in_flight(int descriptor) {
  int ends[2];
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "create a Unix socket");
  const UniqueFd owners[] = {UniqueFd(ends[0]), UniqueFd(ends[1])};
  send_hello(owners[0].get(), {}, descriptor, descriptor);
}

bool has_spare_descriptors(int descriptor, size_t count) {
  UniqueFd copies[kDescriptorsToAnswer];
  for (UniqueFd& copy : std::span(copies).first(count)) {
    copy = UniqueFd(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    if (!copy) return false;
  }
  return true;
}

Receipt peek_hello(int socket, Greeting& greeting) {
  std::byte bytes[sizeof(Hello) + 1];
  SocketMessage envelope(bytes, sizeof bytes);
  const ssize_t size = receive_surely([&] {
    envelope.header.msg_controllen = sizeof envelope.control;
    return recvmsg(socket, &envelope.header, MSG_PEEK | MSG_CMSG_CLOEXEC);
  });
  if (size < 0 && (errno == ENOMEM || errno == ENOBUFS)) throw system_error("read a hello");
  if (size <= 0) return absence(size);

  size_t count = 0;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
      rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    for (size_t i = 0; i < count; ++i) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + i * sizeof fd, sizeof fd);
      (i == 0 ? greeting.ring : i == 1 ? greeting.shared : greeting.bounce) = UniqueFd(fd);
    }
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0 && count < kMostDescriptors)
    throw system_error("take the descriptors in a hello", EMFILE);

  if (size == sizeof(Challenge) && count == 0) {
    greeting.challenge = parse_challenge({bytes, sizeof(Challenge)});
    return Receipt::arrived;
  }
  greeting.hello = parse_hello({bytes, static_cast<size_t>(size)});
  if (count < kFewestDescriptors || count > kMostDescriptors)
    throw Error(FI_EINVAL, "the peer's hello brought no ring");
  return Receipt::arrived;
}

void send_answer(int socket, const Answer& answer) {
  // Closing a socket with the hello unread would reset it, and hide the answer.
  recv(socket, nullptr, 0, 0);
  // Most initiators have hung up already.
  if (send(socket, &answer, sizeof answer, MSG_NOSIGNAL) < 0 &&
      (errno == ENOMEM || errno == ENOBUFS))
    throw system_error("answer a hello");
}

Receipt receive_answer(int socket, Answer& answer) {
  std::byte bytes[sizeof(Answer) + 1];
  const ssize_t size = receive_surely([&] { return recv(socket, bytes, sizeof bytes, 0); });
  if (size <= 0) return absence(size);
  answer = parse_answer({bytes, static_cast<size_t>(size)});
  return Receipt::arrived;
}

}  // namespace keel::shm

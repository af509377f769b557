// What two processes check before they trust each other's memory.
#include "transport/shm/handshake.h"

#include <sys/mman.h>
#include <unistd.h>

#include "fabtests/harness/runner.h"
#include "transport/shm/cma.h"
#include "transport/shm/memfd.h"

namespace keel::shm {

using keel::test::thrown_by;

TEST(memory_that_could_shrink_is_not_mapped) {
  const UniqueFd unsealed(memfd_create("test", MFD_CLOEXEC));
  CHECK(ftruncate(unsealed.get(), 4096) == 0);
  CHECK_HAS(thrown_by([&] { map_peer_memory(unsealed.get(), 4096); }), "not sealed");
  CHECK_HAS(thrown_by([] { map_peer_memory(create_memory("test", 4096).get(), 8192); }),
            "expected size");
}

TEST(a_local_hello_of_another_version_is_refused_by_name) {
  Hello hello;
  hello.from = Address::from_text("fi_keel://5/1/1/1/0/::");
  const auto bytes = std::as_bytes(std::span(&hello, 1));
  CHECK_EQ(parse_hello(bytes).from.id, 1);
  CHECK_HAS(thrown_by([&] { parse_hello(bytes.first(50)); }), "malformed");
  ++hello.from.version;
  CHECK_HAS(thrown_by([&] { parse_hello(bytes.first(50)); }), "has version 6");
}

TEST(single_copy_needs_the_token_and_an_open_guard) {
  volatile uint64_t token = 42;
  Hello hello;
  hello.token = token;
  hello.token_address = reinterpret_cast<uintptr_t>(&token);
  hello.facts = ProcessFacts::of_self(true);
  PeerMemory peer;
  peer.examine(hello.facts, hello, getpid());
  // A container's filter may refuse the call; the reason must then say so.
  if (!peer.allowed()) return CHECK_HAS(peer.refusal(), "seccomp");

  const Mapping memory = Mapping::anonymous(sizeof(RingSegment));
  RingSegment& segment = *memory.as<RingSegment>();
  WriteGuards guards;
  auto from = std::byte{1};
  auto to = std::byte{0};
  const auto write = [&](uint64_t key) {
    return peer.write(WriteGuards::guard_of(segment, key), key, &from,
                      reinterpret_cast<uintptr_t>(&to), 1);
  };
  const uint64_t old = guards.open(segment);
  guards.release(segment, old);
  const uint64_t key = guards.open(segment);
  CHECK(!write(old) && to == std::byte{0});
  CHECK(write(key) && to == from && !write(key) && !WriteGuards::recall(segment, key));

  token = 0;
  CHECK(!peer.read(&to, reinterpret_cast<uintptr_t>(&from), 1) && !peer.allowed());
}

}  // namespace keel::shm

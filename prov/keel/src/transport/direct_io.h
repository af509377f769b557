// The optional parts of a link that move payload without packets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/clock.h"
#include "base/range.h"
#include "memory/regions.h"

namespace keel {

// Where a peer may read or write directly, as it travels in packets.
struct RemoteBuffer {
  uint64_t address = 0;
  uint64_t key = 0;

  explicit operator bool() const { return address != 0; }
  RemoteBuffer operator+(size_t offset) const { return {address + offset, key}; }
};

enum class Access { read, write };

// A part of the application's memory, with the `desc` that its call came with.
struct LocalBuffer {
  std::byte* data = nullptr;
  size_t size = 0;
  memory::Desc desc = memory::Desc::none;
  // The target of a peer's put, which the application may watch or unmap at any time.
  bool is_exposed = false;
  // If this is a piece of a larger buffer: that whole buffer, which a device is to register.
  Range whole{};

  Range range() const { return Range::of(data, size); }
  LocalBuffer part(Range part) const {
    return {data + part.start, part.size(), desc, is_exposed, range()};
  }
};

// Opens a local buffer to one peer until it is released.
struct RemoteKey {
  RemoteBuffer buffer;
  void* handle = nullptr;

  explicit operator bool() const { return static_cast<bool>(buffer); }
};

// How a direct read or write went. `started` is followed by LinkOwner::direct_finished, unless
// the link goes down first. After `refused` the bytes must travel in packets.
enum class Direct { finished, started, refused };

// How an RMA that the peer's device serves alone has begun. `started` is followed by
// LinkOwner::one_sided_finished, unless the link goes down first.
enum class OneSided { started, later, refused };

// How such an RMA has ended.
enum class OneSidedEnd {
  done,
  // Not completed: the peer's device refused it.
  refused,
  // Not completed: the peer's device did not get that far.
  dropped,
  // No answer came, or none that can be trusted. A put may have landed.
  doubtful,
};

// A position among the puts and gets that a device serves for one peer, as a packet sequence
// number.
struct RmaPosition {
  static constexpr uint32_t kSequenceMask = 0xffffff;

  // Identifies the queue pair that they come from. It is 0 if the position is not known.
  uint32_t channel = 0;
  uint32_t sequence = 0;
};

// What the initiator knew of a put when its link ended. The target's position then gives its fate.
struct RmaDoubt {
  OneSidedEnd judge(RmaPosition served) const {
    const uint32_t got = (served.sequence - confirmed.sequence) & RmaPosition::kSequenceMask;
    if (served.channel == 0 || served.channel != confirmed.channel || got > until_last)
      return OneSidedEnd::doubtful;
    return got >= until_landed ? OneSidedEnd::done : OneSidedEnd::dropped;
  }

  RmaPosition confirmed;
  // Sequence numbers from `confirmed` to the end of this put.
  uint32_t until_landed = 0;
  // Sequence numbers from `confirmed` to the end of the last operation that was started.
  uint32_t until_last = 0;
};

// Whether a link has stopped using a buffer. After `later`, the link will stop or the transfer will
// end with no help from the peer's application. After `never`, only the peer's application or the
// link's end can free the buffer.
enum class LetGo { done, later, never };

// How a large payload reaches its sink: in packets, by direct access, or with the sink reading
// one half while the source writes the other.
enum class CopyMethod : uint8_t { pipelined, direct, split };

// What a large payload is for. A direct copy is made by the sink, or for an RMA read by the source.
enum class Transfer : uint8_t { message, rma_write, rma_read };

// Transfers that differ in any of these have different best methods.
struct CopyCase {
  Transfer transfer = Transfer::message;
  // The sink's buffer has been moved into huge pages.
  bool is_huge = false;
  // The source believes that it has sent these very bytes before. The link fills this in.
  bool is_repeat = false;
};

struct CopyPlan {
  CopyMethod method = CopyMethod::pipelined;
  CopyCase of;
  // The link sets `started` if it wants to hear how the plan went.
  std::optional<Nanos> started;
  // When the sink had read its half of a split.
  std::optional<Nanos> half_read;
};

// Reads and writes of the buffers that the two ends open to each other. The defaults are for a link
// that has none. A packet is delivered only after the writes that were started before it.
class DirectIo {
 public:
  // The most reads with one key that may be under way at once.
  static constexpr size_t kReadsPerKey = 2;

  static DirectIo& none();

  virtual RemoteKey make_rkey(LocalBuffer /*buffer*/, Access /*access*/) noexcept { return {}; }
  virtual void release_rkey(const RemoteKey& /*rkey*/) noexcept {}
  // Whether a key that the peer has keeps the pinned region of `desc` in use.
  virtual bool uses_region(memory::Desc /*desc*/) const noexcept { return false; }
  // A transfer has shown that the buffer's pinned region may have old pages.
  virtual void distrust(LocalBuffer /*buffer*/) noexcept {}
  // Between `reserve` and `commit`: the reserved packet tells the peer that we are done with its
  // key. The last packet of every transfer must say so, since a link may rely on it to end the key.
  virtual void return_rkey(RemoteBuffer /*buffer*/) noexcept {}
  // For a key that admits a read: lets the link send the buffer's pages without a copy. Bytes that
  // change after a failure may then still reach the reader, which is harmless because its
  // application hears of the failure.
  virtual void allow_lending(const RemoteKey& /*rkey*/) noexcept {}
  // For a key that admits a write: takes the key back, unless the peer has begun to use it.
  virtual bool recall(const RemoteKey& /*rkey*/) noexcept { return false; }
  // Whether the peer has finished its write with `rkey`, if the link can tell without a packet.
  virtual bool was_written(const RemoteKey& /*rkey*/) const noexcept { return false; }
  // For a transfer whose peer is silent: ends all use of its buffer, through `rkey` and by the
  // direct read or write of `request`. Either may be absent. The key is still released, and the
  // read or write still finishes, as usual.
  virtual LetGo let_go(const RemoteKey& rkey, const void* request) noexcept {
    return rkey ? LetGo::never : request != nullptr ? LetGo::later : LetGo::done;
  }

  virtual Direct read(LocalBuffer /*to*/, RemoteBuffer /*from*/, void* /*request*/) noexcept {
    return Direct::refused;
  }
  virtual Direct write(LocalBuffer /*from*/, RemoteBuffer /*to*/, void* /*request*/) noexcept {
    return Direct::refused;
  }

  // Only a link whose direct access needs the CPU may choose to split. An RMA read has no `source`.
  virtual CopyPlan plan_copy(size_t /*size*/, CopyCase of, RemoteBuffer /*source*/) noexcept {
    return {CopyMethod::direct, of, {}, {}};
  }
  virtual void copy_finished(const CopyPlan& /*plan*/, size_t /*size*/) noexcept {}

 protected:
  ~DirectIo() = default;
};

inline DirectIo& DirectIo::none() {
  struct Absent final : DirectIo {};
  static Absent absent;
  return absent;
}

// RMA on a region of the peer's, by the application's own address and key, that its device serves.
class DeviceRma {
 public:
  // Whether `access` may be called with `key` now.
  virtual bool can_access(uint64_t key) const noexcept = 0;
  // Reads and writes keep their order among themselves, except that a write may pass a read. They
  // keep no order with packets.
  virtual OneSided access(Access access, LocalBuffer local, RemoteBuffer region,
                          void* request) noexcept = 0;

 protected:
  ~DeviceRma() = default;
};

}  // namespace keel

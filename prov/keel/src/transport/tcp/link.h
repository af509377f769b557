// A connection to one peer. link_send.cpp and link_receive.cpp have its two directions.
//
// Direct access is carried by the stream: the kernel works on the application's buffers,
// and a key opens one buffer to one peer, as on a device.
#pragma once

#include "base/list.h"
#include "transport/tcp/connect.h"
#include "transport/tcp/frame.h"

namespace keel::tcp {

class Transport;

class Link final : public keel::Link, public DirectIo, public Socket::Handler {
 public:
  Link(Transport& transport, const Address& peer);
  ~Link();

  std::byte* reserve(size_t size) noexcept override;
  void commit(const PacketHeader& header, size_t size, Urgency urgency) noexcept override;
  bool offer(const PacketHeader& header, const IoList& message, Range part,
             Urgency urgency) noexcept override;
  // The counts are bytes of the stream.
  LinkCounts counts() const noexcept override { return {staged_, pushed_, arrived_}; }
  bool confirm_arrival() noexcept override;

  RemoteKey make_rkey(LocalBuffer buffer, Access access) noexcept override;
  void release_rkey(const RemoteKey& rkey) noexcept override;
  void allow_lending(const RemoteKey& rkey) noexcept override {
    for (Bulk& answer : static_cast<Grant*>(rkey.handle)->answers) answer.may_be_lent = true;
  }
  LetGo let_go(const RemoteKey& rkey, const void* request) noexcept override;
  Direct read(LocalBuffer to, RemoteBuffer from, void* request) noexcept override;
  Direct write(LocalBuffer from, RemoteBuffer to, void* request) noexcept override;

  LinkActivity activity() const noexcept override {
    const uint64_t heard = received_ + (is_receiving ? 1 : 0);
    return {heard, heard + bulk_pushed_, heard + staged_};
  }
  bool nudge() noexcept override;

  void check_liveness(Nanos time, bool awaited) noexcept override;
  bool say_goodbye() noexcept override;
  void drop_buffers() noexcept override;
  // The link touches no buffer of the application's afterwards.
  void abort(Error cause) noexcept override;
  void cut(Error cause) noexcept override;
  bool probe() noexcept override;
  PathReport describe() const override;
  LinkHealth health() const override { return socket_->health(); }

  // Ends the handshake, whichever side connected.
  void establish(std::unique_ptr<Socket> socket, const Address& peer) noexcept;
  unsigned on_ready(uint32_t events) noexcept override;

  // Set while this side connects.
  std::unique_ptr<Connector> connector;

 private:
  friend class Transport;
  enum class Key : uint64_t {};
  // A key's first byte has this address, since 0 would mean none.
  static constexpr uint64_t kFirstAddress = 1;

  // Memory of our own that has replaced the application's buffer; see `let_go`.
  using Substitute = std::unique_ptr<std::byte[]>;

  // One direct transfer of the application's bytes. It is in a list until the transfer is over.
  struct Bulk {
    bool is_moving() const { return hook.is_linked(); }

    std::span<std::byte> left;
    RemoteBuffer remote;
    // For LinkOwner::direct_finished. Null for the answer to a peer's read, which a Grant owns.
    void* request = nullptr;
    ListHook hook;
    bool may_be_lent = false;
    bool is_lent = false;
    Substitute substitute{};
  };

  // What stands behind a RemoteKey.
  struct Grant {
    Link& link;
    std::span<std::byte> bytes;
    Access access;
    Key key{};
    std::array<Bulk, kReadsPerKey> answers{};
    Substitute substitute{};
    ListHook hook{};
  };

  static bool substitute(Substitute& memory, std::span<std::byte>& whole,
                         std::initializer_list<std::span<std::byte>*> parts,
                         Access access) noexcept;

  bool has_kernel_room(size_t size) noexcept;
  void stage(Frame frame, Urgency urgency = Urgency::normal) noexcept;
  bool count_in_burst() noexcept;
  void begin_burst() noexcept;
  void end_burst() noexcept;
  bool may_hold_answer() noexcept;
  void note_send() noexcept;
  bool stage_control() noexcept;
  size_t stage_chunk() noexcept;
  bool push() noexcept;
  bool push_buffered(std::span<std::byte> and_then) noexcept;
  bool note_sent(Moved moved, size_t from_buffer) noexcept;
  void push_soon() noexcept;
  bool has_unpushed() const { return (out_ && out_->size() != 0) || !chunk_.empty(); }
  unsigned transmit() noexcept;
  void await_room(bool awaits) noexcept;
  void stop_sending(int error) noexcept;
  void ask_kernel_what_arrived() noexcept;

  unsigned receive() noexcept;
  size_t bytes_to_ask_for() const noexcept;
  unsigned parse() noexcept;
  unsigned deliver_run() noexcept;
  void heed(uint8_t frame_flags) noexcept;
  void on_frame(const Frame& frame) noexcept;
  Grant* admit(const Span& span, Access access, std::span<std::byte>& bytes) noexcept;
  void on_receipt(uint64_t count) noexcept;
  void on_seal(uint64_t count) noexcept;
  void fill_sink(size_t size) noexcept;
  Ip listening_ip() const noexcept;
  void reject(const char* what) noexcept;
  void broke(int error) noexcept;
  void finish(Bulk& bulk) noexcept;

  Transport& transport_;
  std::unique_ptr<Socket> socket_;
  // Bytes of the outgoing stream that have been given their place in it.
  uint64_t staged_ = 0;
  // Bytes that our kernel has taken.
  uint64_t pushed_ = 0;
  // Bytes that the peer's kernel has.
  uint64_t arrived_ = 0;
  // The value of `arrived_` that a sender waits for.
  uint64_t awaited_ = 0;
  // The part of `pushed_` that was in chunks.
  uint64_t bulk_pushed_ = 0;
  // What the kernel is known to have room for.
  size_t allowance_ = 0;
  // The unsent bytes are those of `out_`, followed by `chunk_`.
  std::unique_ptr<Buffer> out_;
  // The rest of a chunk of `sends_.front()`, or, within `offer`, of the caller's payload.
  std::span<std::byte> chunk_;
  List<Bulk> sends_;
  size_t write_count_ = 0;
  List<Bulk> unasked_reads_;
  // Answers that await their receipt.
  List<Bulk> lent_;
  uint64_t owed_receipts_ = 0;
  uint64_t owed_seals_ = 0;
  // Transport::polls_ when the last packet was counted.
  uint64_t poll_of_burst_ = 0;
  // The packets since that poll, up to kBurstLength.
  uint8_t burst_ = 0;
  bool is_mid_chunk_ = false;
  bool is_chunk_lent_ = false;
  bool does_packet_wait_ = false;
  // Set while packets are delivered, so that their answers share a system call.
  bool is_corked_ = false;
  bool owes_ack_ = false;
  // An unhurried answer is waiting for the next send or poll.
  bool holds_answer_ = false;
  // The application followed the last unhurried answer with a send at once, so the next is held.
  bool sends_after_answers_ = false;
  // When the last unhurried answer was committed, or 0 once a send has followed it.
  Nanos answered_at_ = 0;
  uint64_t poll_of_answer_ = 0;
  bool has_said_goodbye_ = false;
  bool has_dropped_buffers_ = false;
  // Why nothing more can be sent. What the peer sent before the error is still read.
  int send_error_ = 0;

  std::unique_ptr<Buffer> in_;
  uint64_t received_ = 0;
  // Where the rest of the present chunk goes.
  std::span<std::byte> sink_;
  // The grant that admitted the present chunk, if the chunk is a write's.
  Grant* sink_grant_ = nullptr;
  List<Bulk> reads_;
  List<Bulk> unsealed_reads_;
  List<Grant> grants_;
  size_t write_grant_count_ = 0;
  bool has_undelivered_ = false;
  bool owes_quick_ack_ = false;

  uint64_t arrived_at_nudge_ = 0;
  Nanos nudged_at_ = 0;
  Nanos next_liveness_check_ = 0;

  ListHook in_transport_;
  // In the list of links that the next poll must visit, or in that of closing links.
  ListHook in_due_;
  // In the list of links that each tick must visit.
  ListHook in_timed_;
};

}  // namespace keel::tcp

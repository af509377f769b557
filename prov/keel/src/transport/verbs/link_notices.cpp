// A link's notices: credit, nudges, and those of its RmaChannel.
#include "transport/verbs/transport.h"

namespace keel::verbs {
namespace {

constexpr Nanos kUnansweredNudgeInterval = kSecond;

}  // namespace

bool Link::send_notice(Notice notice, bool is_solicited) noexcept {
  if (state != State::ready || has_said_goodbye_ || !make_waiting_room(1)) return false;
  post_notice(notice, is_solicited);
  return true;
}

void Link::post_notice(Notice notice, bool is_solicited) noexcept {
  WorkRequest request;
  request.work.opcode = IBV_WR_SEND_WITH_IMM;
  request.work.send_flags = is_solicited ? IBV_SEND_SOLICITED : 0;
  request.work.imm_data = notice.immediate();
  submit(request, false);
  transport_.flush_batch();
}

// A peer asks one thing at a time, so `waiting_` is full only if the peer breaks the protocol.
void Link::send_answer(Notice notice) noexcept {
  if (waiting_.full()) return abort({FI_EIO, "the peer sent a notice out of turn"});
  if (state == State::ready && !has_said_goodbye_) post_notice(notice, false);
}

void Link::on_notice(Notice notice) noexcept {
  if (state != State::ready) return;
  switch (notice.type) {
    case Notice::Type::nudge:
      owes_answer_ = true;
      return;
    case Notice::Type::credit:
      return on_credit(notice.value);
    case Notice::Type::recall:
      return on_recall();
    case Notice::Type::surrender:
      if (!inbox_->can_shrink()) return;
      if (inbox_->window.surrendered(notice.value)) return inbox_->shrink();
      return abort({FI_EIO, "the peer gave back more credit than it had"});
    case Notice::Type::open:
      ++peer_generation_;
      [[fallthrough]];
    case Notice::Type::opened:
    case Notice::Type::declined:
      ++activity_;
      if (RmaChannel* channel = rma_channel()) return channel->on_notice(notice);
      return send_answer({Notice::Type::declined});
  }
  abort({FI_EIO, "the peer sent a notice of an unknown type"});
}

// A credit of 0 only answers a nudge. It is no activity, or the two ends would keep nudging each
// other.
void Link::on_credit(uint32_t count) noexcept {
  if (count > kLargestWindow - credits_) return abort({FI_EIO, "the peer gave too much credit"});
  if (count == 0) return;
  credits_ += count;
  lacks_credit_ = false;
  ++activity_;
}

void Link::on_recall() noexcept {
  if (credits_ > kLeastWindow &&
      send_notice({Notice::Type::surrender, credits_ - kLeastWindow}, false))
    credits_ = kLeastWindow;
}

void Link::recall_credit() noexcept {
  if (state != State::ready || !inbox_->can_shrink()) return;
  inbox_->shrink();
  if (inbox_->can_shrink() && !was_recalled_)
    was_recalled_ = send_notice({Notice::Type::recall}, false);
}

bool Link::replenish() noexcept {
  if (!inbox_->refill(state != State::closing)) return false;
  CreditWindow& window = inbox_->window;
  if (state != State::ready || has_said_goodbye_ || !(window.is_due() || owes_answer_)) return true;
  const uint32_t owed = window.owed();
  if (!send_notice({Notice::Type::credit, owed}, false)) return false;
  window.repaid(owed);
  owes_answer_ = false;
  return true;
}

// While our device has requests in flight, a nudge would only queue behind them. And a peer whose
// device is reading gives no sign until it has all the bytes.
bool Link::nudge() noexcept {
  const Nanos time = transport_.context_.clock.now();
  if (!grants_.empty() && grants_.front().transfer_time > caps.nudge_patience)
    next_nudge_ = std::max(next_nudge_, time + std::exchange(grants_.front().transfer_time, 0));
  if (last_signalled_ > completed_ || time < next_nudge_ ||
      !send_notice({Notice::Type::nudge}, true))
    return false;
  next_nudge_ = time + kUnansweredNudgeInterval;
  return true;
}

}  // namespace keel::verbs

#include "proto/request.h"

#include "base/assert.h"

namespace keel::proto {
namespace {

using enum RequestState;

constexpr uint32_t any_of(std::initializer_list<RequestState> states) {
  uint32_t set = 0;
  for (const RequestState state : states) set |= 1U << static_cast<unsigned>(state);
  return set;
}

constexpr uint32_t kUnsent = any_of({created, queued, awaiting_credit});
constexpr uint32_t kUnmatched = any_of({created, posted});
constexpr uint32_t kSource = any_of({awaiting_cts, sending_data, awaiting_fin, must_send_written});
constexpr uint32_t kSink = any_of({awaiting_data, must_send_cts, awaiting_device});

struct StateRule {
  RequestState state;
  const char* name;
  uint32_t predecessors;
};

constexpr StateRule kRules[] = {
    {created, "created", 0},
    {queued, "queued", any_of({created, awaiting_device})},
    {awaiting_credit, "awaiting_credit", any_of({created, queued})},
    {awaiting_confirmation, "awaiting_confirmation", kUnsent},
    {awaiting_reply, "awaiting_reply", kUnsent},
    {posted, "posted", any_of({created})},
    {assembling, "assembling", kUnmatched},
    {released, "released", any_of({posted})},
    {awaiting_cts, "awaiting_cts", kUnsent | any_of({must_send_rts})},
    {sending_data, "sending_data", any_of({created}) | kSource},
    {awaiting_fin, "awaiting_fin", kSource},
    {awaiting_data, "awaiting_data", any_of({must_send_cts})},
    {awaiting_device, "awaiting_device",
     kUnsent | kUnmatched | kSink | any_of({must_send_written, awaiting_fin})},
    {must_send_rts, "must_send_rts", kUnsent},
    {must_send_cts, "must_send_cts", kUnsent | kUnmatched | kSink},
    {must_send_written, "must_send_written", any_of({created, must_send_rts}) | kSource},
    {must_send_fin, "must_send_fin", kUnmatched | kSink},
    {unreported, "unreported", ~any_of({unreported, done})},
    {done, "done", ~any_of({done})},
};
static_assert(std::size(kRules) == static_cast<size_t>(done) + 1);

const StateRule& rule_for(RequestState state) {
  const StateRule& rule = kRules[static_cast<size_t>(state)];
  KEEL_ASSERT(rule.state == state);
  return rule;
}

}  // namespace

void Request::note_transition(RequestState next) const noexcept {
  log::debug([&] {
    return format("request %p (context %p): %s -> %s", static_cast<const void*>(this),
                  entry.op_context, rule_for(state).name, rule_for(next).name);
  });
  KEEL_ASSERT((rule_for(next).predecessors & any_of({state})) != 0);
}

void Request::destroy_attachments() noexcept {
  if (has_extras()) std::destroy_at(&extras_);
  if (is_tracked()) std::destroy_at(&tracking_);
}

void Request::copy_operands() {
  if (extras().copy) return;
  std::unique_ptr<std::byte[]>& copy = extras_.copy;
  IoList none;
  IoList& compare = kind() != Kind::message ? rma().compare : none;
  const size_t size = data.size();
  copy = std::make_unique_for_overwrite<std::byte[]>(size + compare.size());
  data.copy_out(0, copy.get(), size);
  compare.copy_out(0, copy.get() + size, compare.size());
  data = {copy.get(), size};
  compare = {copy.get() + size, compare.size()};
}

}  // namespace keel::proto

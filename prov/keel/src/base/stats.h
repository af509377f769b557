// What a domain has done, for FI_KEEL_STATS and fi_ext_keel.h.
#pragma once

#include <cstdint>

namespace keel {

// In the order in which they are printed.
// clang-format off
#define KEEL_EACH_STAT(STAT) \
  STAT(messages_sent) \
  STAT(messages_received) \
  STAT(messages_unexpected) \
  STAT(rma_operations) \
  STAT(shm_eager_bytes) \
  STAT(shm_pipelined_bytes) \
  STAT(shm_lane_bytes) \
  STAT(shm_streamed_bytes) \
  STAT(shm_single_copy_bytes) \
  STAT(shm_offered_bytes) \
  STAT(shm_fetched_bytes) \
  STAT(verbs_eager_bytes) \
  STAT(verbs_pipelined_bytes) \
  STAT(verbs_rdma_read_bytes) \
  STAT(verbs_rdma_write_bytes) \
  STAT(verbs_sends) \
  STAT(verbs_inline_sends) \
  STAT(verbs_signalled_sends) \
  STAT(verbs_post_calls) \
  STAT(verbs_window_binds) \
  STAT(verbs_handshake_restarts) \
  STAT(tcp_eager_bytes) \
  STAT(tcp_pipelined_bytes) \
  STAT(tcp_direct_bytes) \
  STAT(tcp_spliced_bytes) \
  STAT(tcp_sent_bytes) \
  STAT(tcp_received_bytes) \
  STAT(tcp_polls) \
  STAT(tcp_redials) \
  STAT(tcp_refused_calls) \
  STAT(tcp_nudge_connects) \
  STAT(tcp_held_answers) \
  STAT(mr_hits) \
  STAT(mr_misses) \
  STAT(mr_invalidations) \
  STAT(mr_evictions) \
  STAT(mr_refusals) \
  STAT(mr_entries) \
  STAT(mr_bytes) \
  STAT(unexpected_bytes) \
  STAT(peers_connected) \
  STAT(peers_lost) \
  STAT(peers_failed) \
  STAT(links_released) \
  STAT(credit_waits) \
  STAT(credit_overdrafts) \
  STAT(shortage_retries) \
  STAT(async_progress_runs) \
  STAT(nudges_sent) \
  STAT(mapping_probes) \
  STAT(verbs_work_requests) \
  STAT(verbs_rma_requests) \
  STAT(verbs_rma_redone) \
  STAT(mr_region_bytes) \
  STAT(links_suspended) \
  STAT(links_handed_over) \
  STAT(verbs_queue_pairs) \
  STAT(verbs_receive_bytes) \
  STAT(verbs_credit_waits) \
  STAT(verbs_connect_retries) \
  STAT(injects_dropped) \
  STAT(transfers_redone) \
  STAT(mr_stale_regions) \
  STAT(outages_survived) \
  STAT(outage_ms) \
  STAT(path_changes) \
  STAT(packets_replayed) \
  STAT(replay_bytes) \
  STAT(huge_pages) \
  STAT(rails) \
  STAT(rails_opened) \
  STAT(rails_failed) \
  STAT(rail_bytes) \
  STAT(mr_uncached)
// clang-format on

// Each worker and the cache has its own, written under its lock.
// A byte counts once at its sender and once at its receiver, except that direct access counts at
// the side that starts it, and the bounce buffer at its writer.
struct Stats {
#define KEEL_STAT(name) uint64_t name = 0;
  KEEL_EACH_STAT(KEEL_STAT)
#undef KEEL_STAT
};

struct StatField {
  const char* name;
  uint64_t Stats::*value;
};

inline constexpr StatField kStatFields[] = {
#define KEEL_STAT(name) {#name, &Stats::name},
    KEEL_EACH_STAT(KEEL_STAT)
#undef KEEL_STAT
};

// For a worker that has closed. Gauges give a present level and not a total, so they no longer
// count.
inline Stats without_gauges(Stats stats) {
  stats.unexpected_bytes = stats.verbs_queue_pairs = stats.verbs_receive_bytes =
      stats.replay_bytes = stats.rails = 0;
  return stats;
}

inline Stats& operator+=(Stats& sum, const Stats& part) {
  for (const StatField& field : kStatFields) sum.*field.value += part.*field.value;
  return sum;
}

}  // namespace keel

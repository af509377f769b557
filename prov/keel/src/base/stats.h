// What a domain has done, for FI_KEEL_STATS and fi_ext_keel.h.
#pragma once

#include <cstdint>

namespace keel {

// Each worker and the cache has its own, written under its lock.
// A byte counts once at its sender and once at its receiver, except that direct access counts at
// the side that starts it, and the bounce buffer at its writer.
struct Stats {
  uint64_t messages_sent = 0;
  uint64_t messages_received = 0;
  uint64_t messages_unexpected = 0;
  uint64_t rma_operations = 0;
  uint64_t shm_eager_bytes = 0;
  uint64_t shm_pipelined_bytes = 0;
  uint64_t shm_lane_bytes = 0;
  uint64_t shm_streamed_bytes = 0;
  uint64_t shm_single_copy_bytes = 0;
  uint64_t shm_offered_bytes = 0;
  uint64_t shm_fetched_bytes = 0;
  uint64_t verbs_eager_bytes = 0;
  uint64_t verbs_pipelined_bytes = 0;
  uint64_t verbs_rdma_read_bytes = 0;
  uint64_t verbs_rdma_write_bytes = 0;
  uint64_t verbs_sends = 0;
  uint64_t verbs_inline_sends = 0;
  uint64_t verbs_signalled_sends = 0;
  uint64_t verbs_post_calls = 0;
  uint64_t verbs_window_binds = 0;
  uint64_t verbs_handshake_restarts = 0;
  uint64_t tcp_eager_bytes = 0;
  uint64_t tcp_pipelined_bytes = 0;
  uint64_t tcp_direct_bytes = 0;
  uint64_t tcp_spliced_bytes = 0;
  uint64_t tcp_sent_bytes = 0;
  uint64_t tcp_received_bytes = 0;
  uint64_t tcp_polls = 0;
  uint64_t tcp_redials = 0;
  uint64_t tcp_refused_calls = 0;
  uint64_t mr_hits = 0;
  uint64_t mr_misses = 0;
  uint64_t mr_invalidations = 0;
  uint64_t mr_evictions = 0;
  uint64_t mr_refusals = 0;
  uint64_t mr_entries = 0;
  uint64_t mr_bytes = 0;
  uint64_t unexpected_bytes = 0;
  uint64_t peers_connected = 0;
  uint64_t peers_lost = 0;
  uint64_t links_released = 0;
  uint64_t credit_waits = 0;
  uint64_t credit_overdrafts = 0;
  uint64_t shortage_retries = 0;
  uint64_t async_progress_runs = 0;
  uint64_t nudges_sent = 0;
  uint64_t mapping_probes = 0;
  uint64_t verbs_work_requests = 0;
  uint64_t verbs_rma_requests = 0;
  uint64_t verbs_rma_redone = 0;
  uint64_t mr_region_bytes = 0;
  uint64_t links_suspended = 0;
  uint64_t links_handed_over = 0;
  uint64_t verbs_queue_pairs = 0;
  uint64_t verbs_receive_bytes = 0;
  uint64_t verbs_credit_waits = 0;
  uint64_t verbs_connect_retries = 0;
  uint64_t injects_dropped = 0;
  uint64_t transfers_redone = 0;
  uint64_t mr_stale_regions = 0;
};

struct StatField {
  const char* name;
  uint64_t Stats::*value;
};

inline constexpr StatField kStatFields[] = {
#define KEEL_STAT(name) \
  { #name, &Stats::name }
    KEEL_STAT(messages_sent),
    KEEL_STAT(messages_received),
    KEEL_STAT(messages_unexpected),
    KEEL_STAT(rma_operations),
    KEEL_STAT(shm_eager_bytes),
    KEEL_STAT(shm_pipelined_bytes),
    KEEL_STAT(shm_lane_bytes),
    KEEL_STAT(shm_streamed_bytes),
    KEEL_STAT(shm_single_copy_bytes),
    KEEL_STAT(shm_offered_bytes),
    KEEL_STAT(shm_fetched_bytes),
    KEEL_STAT(verbs_eager_bytes),
    KEEL_STAT(verbs_pipelined_bytes),
    KEEL_STAT(verbs_rdma_read_bytes),
    KEEL_STAT(verbs_rdma_write_bytes),
    KEEL_STAT(verbs_sends),
    KEEL_STAT(verbs_inline_sends),
    KEEL_STAT(verbs_signalled_sends),
    KEEL_STAT(verbs_post_calls),
    KEEL_STAT(verbs_window_binds),
    KEEL_STAT(verbs_handshake_restarts),
    KEEL_STAT(tcp_eager_bytes),
    KEEL_STAT(tcp_pipelined_bytes),
    KEEL_STAT(tcp_direct_bytes),
    KEEL_STAT(tcp_spliced_bytes),
    KEEL_STAT(tcp_sent_bytes),
    KEEL_STAT(tcp_received_bytes),
    KEEL_STAT(tcp_polls),
    KEEL_STAT(tcp_redials),
    KEEL_STAT(tcp_refused_calls),
    KEEL_STAT(mr_hits),
    KEEL_STAT(mr_misses),
    KEEL_STAT(mr_invalidations),
    KEEL_STAT(mr_evictions),
    KEEL_STAT(mr_refusals),
    KEEL_STAT(mr_entries),
    KEEL_STAT(mr_bytes),
    KEEL_STAT(unexpected_bytes),
    KEEL_STAT(peers_connected),
    KEEL_STAT(peers_lost),
    KEEL_STAT(links_released),
    KEEL_STAT(credit_waits),
    KEEL_STAT(credit_overdrafts),
    KEEL_STAT(shortage_retries),
    KEEL_STAT(async_progress_runs),
    KEEL_STAT(nudges_sent),
    KEEL_STAT(mapping_probes),
    KEEL_STAT(verbs_work_requests),
    KEEL_STAT(verbs_rma_requests),
    KEEL_STAT(verbs_rma_redone),
    KEEL_STAT(mr_region_bytes),
    KEEL_STAT(links_suspended),
    KEEL_STAT(links_handed_over),
    KEEL_STAT(verbs_queue_pairs),
    KEEL_STAT(verbs_receive_bytes),
    KEEL_STAT(verbs_credit_waits),
    KEEL_STAT(verbs_connect_retries),
    KEEL_STAT(injects_dropped),
    KEEL_STAT(transfers_redone),
    KEEL_STAT(mr_stale_regions),
#undef KEEL_STAT
};
static_assert(sizeof kStatFields / sizeof(StatField) == sizeof(Stats) / sizeof(uint64_t));

// For a worker that has gone: these say what there is now, and not what has happened.
inline Stats without_gauges(Stats stats) {
  stats.unexpected_bytes = stats.verbs_queue_pairs = stats.verbs_receive_bytes = 0;
  return stats;
}

inline Stats& operator+=(Stats& sum, const Stats& part) {
  for (const StatField& field : kStatFields) sum.*field.value += part.*field.value;
  return sum;
}

}  // namespace keel

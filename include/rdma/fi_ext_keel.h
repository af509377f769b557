/* Extensions of the keel provider. fi_keel(7) describes them.
 *
 * Each table comes from fi_open_ops(fid, NAME, 0, (void **) &ops, NULL). Tables and structures
 * only grow at the end: check a table's `size` before calling a member that a later version
 * added. The calls follow the domain's threading model and return 0 or a negative FI_E* code.
 */
#ifndef FI_EXT_KEEL_H
#define FI_EXT_KEEL_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FI_KEEL_EXT_VERSION 1
#define FI_KEEL_FABRIC_OPS_1 "keel fabric ops 1"
#define FI_KEEL_DOMAIN_OPS_1 "keel domain ops 1"
#define FI_KEEL_ENDPOINT_OPS_1 "keel endpoint ops 1"

enum { FI_KEEL_TEXT_MAX = 512 };

/* These concern the whole process, whichever keel fabric they are opened on. */
struct fi_keel_ops_fabric {
  size_t size;
  /* Visits every open keel endpoint, such as those inside an MPI library. `visit` must not open
   * or close a domain or an endpoint. */
  int (*each_endpoint)(void (*visit)(struct fid_domain* domain, struct fid_ep* endpoint,
                                     void* argument),
                       void* argument);
  /* A handle on keel's userfaultfd monitor, for fi_import_fid on libfabric's "mr_cache". Undo
   * the import with fi_close on the monitor's fid before releasing it. */
  int (*export_monitor)(struct fid_mem_monitor** monitor);
  int (*release_monitor)(struct fid_mem_monitor* monitor);
};

struct fi_keel_cache_trial {
  /* Set by the caller: sizeof this structure, and how many buffers to cache at once. */
  size_t size;
  size_t entries;
  /* Whether buffers were hit, and one whose pages were replaced was not. */
  int works;
  /* Whether a device registered them; without one, the trial only pretends to. */
  int pinned;
  double hit_nanoseconds;
  /* The monitor in use, or why the cache is off and what to change. */
  char status[FI_KEEL_TEXT_MAX];
};

struct fi_keel_async_progress {
  /* Set by the caller to sizeof this structure. */
  size_t size;
  /* Whether peers are served while the application makes no call. */
  int works;
  /* How, or why not. */
  char status[FI_KEEL_TEXT_MAX];
};

struct fi_keel_ops_domain {
  size_t size;
  /* Visits the counters that FI_KEEL_STATS prints. */
  int (*each_counter)(struct fid_domain* domain,
                      void (*visit)(const char* name, uint64_t value, void* argument),
                      void* argument);
  /* Tries a registration cache with the domain's settings. The domain's own is not touched. */
  int (*try_cache)(struct fid_domain* domain, struct fi_keel_cache_trial* trial);
  int (*async_progress)(struct fid_domain* domain, struct fi_keel_async_progress* progress);
};

enum fi_keel_path {
  /* Not settled yet: drive progress on both sides and ask again. */
  FI_KEEL_PATH_PENDING,
  FI_KEEL_PATH_FAILED,
  FI_KEEL_PATH_SELF,
  /* Shared memory, and this side may copy straight from and to the peer where that is faster. */
  FI_KEEL_PATH_SINGLE_COPY,
  /* Shared memory only. */
  FI_KEEL_PATH_SHARED_MEMORY,
  FI_KEEL_PATH_VERBS,
  FI_KEEL_PATH_TCP
};

/* Where payload that is copied through shared memory waits for its receiver. */
enum fi_keel_staging {
  FI_KEEL_STAGING_RING,
  /* A longer buffer of the sender's. */
  FI_KEEL_STAGING_LANE,
  /* The same, written past the caches. */
  FI_KEEL_STAGING_STREAMED
};

struct fi_keel_peer {
  /* Set by the caller to sizeof this structure. */
  size_t size;
  enum fi_keel_path path;
  /* Within a node: what now measures fastest for large payloads from this peer. */
  enum fi_keel_staging staging;
  char reason[FI_KEEL_TEXT_MAX];
};

/* A connection on which this endpoint reads large transfers from a peer. */
struct fi_keel_rail {
  /* 1 for the connection that also carries the peer's packets. */
  int ordered;
  /* What has been read on it; that as a part of 1; and its recent rate. */
  uint64_t bytes;
  double share;
  double bytes_per_second;
  /* As in "from 10.0.1.1 to 10.0.1.2". It lasts as long as the visit. */
  const char* route;
};

struct fi_keel_queue_entry {
  /* 0 for a posted receive, 1 for a message that no receive has matched. */
  int unexpected;
  /* FI_TAGGED or FI_MSG. */
  uint64_t flags;
  /* FI_ADDR_UNSPEC for any source, or for a sender that is not in the address vector. */
  fi_addr_t source;
  uint64_t tag;
  uint64_t ignore;
  size_t length;
  void* context;
};

enum fi_keel_copy_method {
  FI_KEEL_COPY_PIPELINED,
  FI_KEEL_COPY_SINGLE,
  /* Single copy, with the sender and the receiver each doing half. */
  FI_KEEL_COPY_SPLIT,
  FI_KEEL_COPY_METHODS
};

struct fi_keel_copy_choice {
  /* Set by the caller to sizeof this structure. */
  size_t size;
  enum fi_keel_copy_method method;
  /* The time of one message by each method, or 0 if it has not been measured. */
  double nanoseconds[FI_KEEL_COPY_METHODS];
};

struct fi_keel_ops_endpoint {
  size_t size;
  /* Starts connecting if need be. */
  int (*peer)(struct fid_ep* endpoint, fi_addr_t address, struct fi_keel_peer* peer);
  /* Visits the posted receives and the unexpected messages, oldest first. */
  int (*each_queued)(struct fid_ep* endpoint,
                     void (*visit)(const struct fi_keel_queue_entry* entry, void* argument),
                     void* argument);
  /* How messages of this length are now received within the node. */
  int (*copy_choice)(struct fid_ep* endpoint, size_t length, struct fi_keel_copy_choice* choice);
  /* Visits the rails of a peer. There are none until large transfers could use several. */
  int (*each_rail)(struct fid_ep* endpoint, fi_addr_t address,
                   void (*visit)(const struct fi_keel_rail* rail, void* argument), void* argument);
};

#ifdef __cplusplus
}
#endif

#endif

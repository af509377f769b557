#include "fabtests/harness/nic.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// What this file defines of these libraries takes the place of their own.
#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#pragma GCC visibility pop

// Only the provider links them, and RTLD_NEXT does not see into a library that dlopen has loaded.
#define ORIGINAL(library, name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen(library, RTLD_NOW), #name))
#define VERBS(name) ORIGINAL("libibverbs.so.1", name)
#define CM(name) ORIGINAL("librdmacm.so.1", name)

using keel::test::nic;

namespace {

constexpr int kAny = INT32_MAX;
constexpr int kNoResources = 3;

// The figures are those of the drivers in Linux 6.12 and rdma-core.
struct Model {
  enum class Windows { work, absent, unreported, only_reported, cannot_bind };

  std::string_view name;
  // More is refused; and what is granted of less.
  uint32_t largest_inline = UINT32_MAX;
  uint32_t granted_inline = UINT32_MAX;
  Windows windows = Windows::work;
  bool is_infiniband = false;
  // What each queue pair takes of the memlock limit.
  size_t pinned_bytes = 0;
  int max_qp = kAny;
  int max_sge = kAny;
  int max_srq = kAny;
  int max_qp_wr = kAny;
  int max_srq_wr = kAny;
  int max_cqe = kAny;
  uint32_t max_msg_sz = UINT32_MAX;
  // It grants any inline size, and then ignores the flag.
  bool ignores_inline = false;
  bool arms_for_solicited = true;
};

using enum Model::Windows;
constexpr Model kModels[] = {
    {.name = ""},
    {.name = "mlx5",
     .is_infiniband = true,
     .pinned_bytes = 36 << 10,
     .max_qp = 131072,
     .max_sge = 30},
    {.name = "hfi1",
     .granted_inline = 0,
     .windows = absent,
     .is_infiniband = true,
     .max_qp = 32768,
     .max_srq = 1024},
    {.name = "e810",
     .largest_inline = 101,
     .windows = unreported,
     .pinned_bytes = 16 << 10,
     .max_qp = 262144,
     .max_sge = 13,
     .max_srq = 0,
     .max_srq_wr = 0},
    {.name = "bnxt_re",
     .largest_inline = 96,
     .windows = only_reported,
     .pinned_bytes = 16 << 10,
     .max_qp = 65536,
     .max_sge = 6},
    {.name = "mana",
     .windows = cannot_bind,
     .pinned_bytes = 16 << 10,
     .max_srq = 0,
     .max_srq_wr = 0,
     .ignores_inline = true,
     .arms_for_solicited = false},
    {.name = "tiny",
     .largest_inline = 0,
     .max_sge = 1,
     .max_qp_wr = 8,
     .max_srq_wr = 32,
     .max_cqe = 64,
     .max_msg_sz = 32 << 10},
};

const Model& model() {
  const char* name = std::getenv("KEEL_TEST_NIC");
  const Model* found = std::ranges::find(kModels, name != nullptr ? name : "", &Model::name);
  if (found != std::end(kModels)) return *found;
  std::fprintf(stderr, "KEEL_TEST_NIC=%s is no device that can be imitated\n", name);
  std::abort();
}

struct Ballast {
  std::vector<char> memory;
  ibv_mr* region = nullptr;
};

struct State {
  std::mutex mutex;
  std::map<ibv_qp*, Ballast> queue_pairs;
  // Every device has the same driver.
  const Model* model = nullptr;
  decltype(ibv_context_ops::post_send) post_send = nullptr;
  decltype(ibv_context_ops::poll_cq) poll_cq = nullptr;
  decltype(ibv_context_ops::req_notify_cq) req_notify_cq = nullptr;
  decltype(verbs_context::query_port) query_port = nullptr;
  // The ends of the pipes that stand for devices' events, and the inodes of those that have hung
  // up.
  std::map<ibv_context*, int> event_pipes;
  std::map<ibv_context*, int> kernels_events;
  std::vector<ino_t> removed;
  std::atomic<rdma_cm_id*> listener{nullptr};
  rdma_cm_event listener_event{};
  // It has a lock of its own, since a queue pair's ballast is not counted.
  std::mutex access_mutex;
  std::map<ibv_mr*, unsigned> access;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

std::nullptr_t refusal(int code) {
  errno = code;
  return nullptr;
}

bool happens(std::atomic<int>& count) { return count > 0 && count-- > 0; }

using DeviceList = std::unique_ptr<ibv_device*[], void (*)(ibv_device**)>;
DeviceList devices() { return {VERBS(ibv_get_device_list)(nullptr), VERBS(ibv_free_device_list)}; }

// A port's LID is its device's place in the list, from 1.
int query_port(ibv_context* context, uint8_t number, ibv_port_attr* port, size_t size) {
  if (const int failure = state().query_port(context, number, port, size)) return failure;
  port->max_msg_sz = std::min(port->max_msg_sz, model().max_msg_sz);
  if (!model().is_infiniband) return 0;
  port->link_layer = IBV_LINK_LAYER_INFINIBAND;
  port->flags = 0;
  port->pkey_tbl_len = static_cast<uint16_t>(nic.partitions.size());
  port->sm_lid = port->lid = 1;
  for (const DeviceList list = devices(); list[port->lid - 1] != context->device;) ++port->lid;
  return 0;
}

void route_by_lid(const ibv_qp& queue_pair, ibv_qp_attr& wanted) {
  constexpr int kIpv4Gid = 1;
  ibv_ah_attr& path = wanted.ah_attr;
  ibv_context* other = VERBS(ibv_open_device)(devices()[path.dlid - 1]);
  VERBS(ibv_query_gid)(other, 1, kIpv4Gid, &path.grh.dgid);
  const bool is_to_itself =
      other->device == queue_pair.context->device && wanted.dest_qp_num == queue_pair.qp_num;
  VERBS(ibv_close_device)(other);
  path.is_global = 1;
  path.grh.sgid_index = kIpv4Gid;
  path.grh.hop_limit = 1;
  if (is_to_itself) return;
  if (nic.lids_lead_nowhere) wanted.dest_qp_num ^= 0x80000;
  ++nic.routes_by_lid;
}

// As in rdma-core before 44.
int poll_as_irdma(ibv_cq* queue, int most, ibv_wc* completions) {
  const int count = state().poll_cq(queue, most, completions);
  for (int i = 0; i < count; ++i)
    if (completions[i].opcode == IBV_WC_RECV && (completions[i].wc_flags & IBV_WC_WITH_IMM) != 0)
      completions[i].opcode = IBV_WC_RECV_RDMA_WITH_IMM;
  return count;
}

int arm_for_any(ibv_cq* queue, int solicited_only) {
  nic.refused_arms += solicited_only != 0 ? 1 : 0;
  return solicited_only != 0 ? EOPNOTSUPP : state().req_notify_cq(queue, 0);
}

// libibverbs reads the pipe as it would the kernel's descriptor.
void replace_events(ibv_context& context) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) std::abort();
  state().kernels_events[&context] = std::exchange(context.async_fd, ends[0]);
  state().event_pipes[&context] = ends[1];
}

// The kernel must be given its own descriptor for a new queue. The caller has the state's mutex.
auto with_kernels_events(ibv_context& context, const auto& create) {
  const auto own = state().kernels_events.find(&context);
  if (own == state().kernels_events.end()) return create();
  std::swap(own->second, context.async_fd);
  const auto made = create();
  std::swap(own->second, context.async_fd);
  return made;
}

void count_access(unsigned access, int change) {
  nic.readable_registrations += (access & IBV_ACCESS_REMOTE_READ) != 0 ? change : 0;
  nic.writable_registrations += (access & IBV_ACCESS_REMOTE_WRITE) != 0 ? change : 0;
}

// As on a device, the requests ahead of one that is refused are posted.
int post_send(ibv_qp* queue_pair, ibv_send_wr* first, ibv_send_wr** refused) {
  const Model& limits = *state().model;
  ibv_send_wr** end = &first;
  for (; *end != nullptr; end = &(*end)->next) {
    ibv_send_wr& work = **end;
    if (limits.ignores_inline) work.send_flags &= ~IBV_SEND_INLINE;
    if (limits.windows == cannot_bind && work.opcode == IBV_WR_BIND_MW) break;
    const bool is_inline = (work.send_flags & IBV_SEND_INLINE) != 0;
    uint64_t size = 0;
    for (int i = 0; i < work.num_sge; ++i) size += work.sg_list[i].length;
    nic.tests_posted += size == 4096 && (work.send_flags & IBV_SEND_SOLICITED) != 0 ? 1 : 0;
    nic.probes_posted += size == 0 && work.opcode == IBV_WR_RDMA_WRITE ? 1 : 0;
    if (size >
        (is_inline ? std::min(limits.largest_inline, limits.granted_inline) : limits.max_msg_sz))
      break;
  }
  ibv_send_wr* const bad = std::exchange(*end, nullptr);
  const int failure = first != nullptr ? state().post_send(queue_pair, first, refused) : 0;
  *end = bad;
  if (failure != 0 || bad == nullptr) return failure;
  *refused = bad;
  return EINVAL;
}

}  // namespace

ibv_context* ibv_open_device(ibv_device* device) {
  ibv_context* context = VERBS(ibv_open_device)(device);
  if (context == nullptr || (model().name.empty() && !nic.takes_events)) return context;
  const std::lock_guard guard(state().mutex);
  if (nic.takes_events) replace_events(*context);
  if (!model().arms_for_solicited)
    state().req_notify_cq = std::exchange(context->ops.req_notify_cq, arm_for_any);
  state().model = &model();
  state().post_send = std::exchange(context->ops.post_send, post_send);
  if (model().name == "e810") state().poll_cq = std::exchange(context->ops.poll_cq, poll_as_irdma);
  state().query_port = std::exchange(verbs_get_ctx(context)->query_port, query_port);
  if (model().windows == absent || model().windows == only_reported)
    context->ops.alloc_mw = nullptr;
  return context;
}

int ibv_close_device(ibv_context* context) {
  const std::lock_guard guard(state().mutex);
  if (const auto pipe = state().event_pipes.extract(context)) close(pipe.mapped());
  if (const auto own = state().kernels_events.extract(context)) close(own.mapped());
  return VERBS(ibv_close_device)(context);
}

int ibv_query_pkey(ibv_context* context, uint8_t port_num, int index, __be16* pkey) {
  if (!model().is_infiniband) return VERBS(ibv_query_pkey)(context, port_num, index, pkey);
  *pkey = htons(nic.partitions.at(index));
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  if (const int failure = VERBS(ibv_query_device)(context, device_attr)) return failure;
  const Model& limits = model();
  for (const auto& [field, most] : {std::pair(&device_attr->max_qp, limits.max_qp),
                                    {&device_attr->max_sge, limits.max_sge},
                                    {&device_attr->max_srq, limits.max_srq},
                                    {&device_attr->max_qp_wr, limits.max_qp_wr},
                                    {&device_attr->max_srq_wr, limits.max_srq_wr},
                                    {&device_attr->max_cqe, limits.max_cqe}})
    *field = std::min(*field, most);
  if (limits.windows == absent || limits.windows == unreported)
    device_attr->device_cap_flags &=
        ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
  if (limits.windows == absent) device_attr->max_mw = 0;
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  if (cqe > model().max_cqe) return refusal(EINVAL);
  const std::lock_guard guard(state().mutex);
  return with_kernels_events(*context, [&] {
    return VERBS(ibv_create_cq)(context, cqe, cq_context, channel, comp_vector);
  });
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  if (model().max_srq == 0) return refusal(EOPNOTSUPP);
  if (std::cmp_greater(srq_init_attr->attr.max_wr, model().max_srq_wr)) return refusal(EINVAL);
  const std::lock_guard guard(state().mutex);
  return with_kernels_events(*pd->context,
                             [&] { return VERBS(ibv_create_srq)(pd, srq_init_attr); });
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  const Model& limits = model();
  ibv_qp_cap& cap = qp_init_attr->cap;
  if (cap.max_inline_data > limits.largest_inline && limits.name == "bnxt_re") return nullptr;
  if (cap.max_inline_data > limits.largest_inline ||
      std::cmp_greater(std::max(cap.max_send_wr, cap.max_recv_wr), limits.max_qp_wr) ||
      std::cmp_greater(std::max(cap.max_send_sge, cap.max_recv_sge), limits.max_sge))
    return refusal(EINVAL);
  const std::lock_guard guard(state().mutex);
  auto& alive = state().queue_pairs;
  if (const char* most = std::getenv("KEEL_TEST_MOST_QPS");
      most != nullptr && alive.size() >= std::stoul(most))
    return refusal(ENOMEM);
  Ballast ballast{std::vector<char>(limits.pinned_bytes)};
  if (limits.pinned_bytes != 0) {
    ballast.region = VERBS(ibv_reg_mr_iova2)(pd, ballast.memory.data(), limits.pinned_bytes,
                                             reinterpret_cast<uintptr_t>(ballast.memory.data()),
                                             IBV_ACCESS_LOCAL_WRITE);
    if (ballast.region == nullptr) return nullptr;
  }
  ibv_qp* made =
      with_kernels_events(*pd->context, [&] { return VERBS(ibv_create_qp)(pd, qp_init_attr); });
  if (made == nullptr) return nullptr;
  cap.max_inline_data =
      std::min({cap.max_inline_data, limits.granted_inline, limits.largest_inline});
  alive[made] = std::move(ballast);
  nic.most_queue_pairs = std::max(nic.most_queue_pairs.load(), static_cast<int>(alive.size()));
  return made;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const std::lock_guard guard(state().mutex);
  if (const auto entry = state().queue_pairs.extract(qp); entry && entry.mapped().region != nullptr)
    VERBS(ibv_dereg_mr)(entry.mapped().region);
  return VERBS(ibv_destroy_qp)(qp);
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  ibv_qp_attr wanted = *attr;
  const bool sets_path = (attr_mask & IBV_QP_AV) != 0;
  if (sets_path && model().is_infiniband && wanted.ah_attr.is_global == 0)
    route_by_lid(*qp, wanted);
  if ((attr_mask & IBV_QP_PKEY_INDEX) != 0)
    nic.partition = nic.partitions.at(std::exchange(wanted.pkey_index, 0));
  if (const int failure = VERBS(ibv_modify_qp)(qp, &wanted, attr_mask)) return failure;
  if (ibv_qp_init_attr shape{};
      sets_path && VERBS(ibv_query_qp)(qp, &wanted, IBV_QP_AV, &shape) == 0) {
    nic.service_level = attr->ah_attr.sl;
    nic.traffic_class = wanted.ah_attr.grh.traffic_class;
  }
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  ++((access & IBV_ACCESS_RELAXED_ORDERING) != 0 ? nic.relaxed_registrations
                                                 : nic.strict_registrations);
  ibv_mr* made = VERBS(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
  if (made == nullptr) return nullptr;
  const std::lock_guard guard(state().access_mutex);
  count_access(state().access[made] = access, 1);
  return made;
}

int ibv_dereg_mr(ibv_mr* mr) {
  const std::lock_guard guard(state().access_mutex);
  if (const auto entry = state().access.extract(mr)) count_access(entry.mapped(), -1);
  return VERBS(ibv_dereg_mr)(mr);
}

ibv_fork_status ibv_is_fork_initialized() {
  return nic.fork_moves_pages ? IBV_FORK_DISABLED : VERBS(ibv_is_fork_initialized)();
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
  return nic.has_ipoib ? CM(rdma_bind_addr)(id, addr) : (errno = ENODEV, -1);
}

int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, size_t optlen) {
  if (level == RDMA_OPTION_ID && optname == RDMA_OPTION_ID_TOS)
    nic.type_of_service = *static_cast<uint8_t*>(optval);
  return CM(rdma_set_option)(id, level, optname, optval, optlen);
}

int rdma_listen(rdma_cm_id* id, int backlog) {
  const int result = CM(rdma_listen)(id, backlog);
  state().listener = id;
  ++nic.listeners;
  return result;
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  ++nic.requests;
  if (nic.before_request) std::exchange(nic.before_request, nullptr)();
  nic.requested_with = conn_param->qp_num;
  if (nic.on_request)
    nic.on_request({static_cast<std::byte*>(const_cast<void*>(conn_param->private_data)),
                    conn_param->private_data_len});
  return CM(rdma_connect)(id, conn_param);
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
  nic.accepted_with = conn_param->qp_num;
  if (conn_param->qp_num == nic.requested_with) nic.has_named_twice = true;
  return CM(rdma_accept)(id, conn_param);
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  return event == &state().listener_event ? 0 : CM(rdma_ack_cm_event)(event);
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  if (const int type = nic.listener_event.exchange(-1); type >= 0) {
    *event = &state().listener_event;
    (*event)->id = state().listener;
    (*event)->event = static_cast<rdma_cm_event_type>(type);
    return 0;
  }
  if (CM(rdma_get_cm_event)(channel, event) != 0) return -1;
  rdma_cm_event& news = **event;
  if (news.event == RDMA_CM_EVENT_CONNECT_REQUEST && happens(nic.full_backlogs)) {
    rdma_cm_id* id = news.id;
    CM(rdma_ack_cm_event)(&news);
    // The kernel rejects it, with no private data, just as it does for a full backlog.
    CM(rdma_destroy_id)(id);
    return errno = EAGAIN, -1;
  }
  if (news.event == RDMA_CM_EVENT_REJECTED) nic.requested_with = 0;
  const auto* data = static_cast<const char*>(news.param.conn.private_data);
  if (news.event == RDMA_CM_EVENT_REJECTED && nic.blames_kernel && (data == nullptr || *data == 0))
    news.status = kNoResources;
  const bool loses_address =
      news.event == RDMA_CM_EVENT_ADDR_RESOLVED && happens(nic.address_errors);
  if (loses_address || (news.event == RDMA_CM_EVENT_ROUTE_RESOLVED && happens(nic.route_errors))) {
    news.event = loses_address ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ROUTE_ERROR;
    news.status = -ETIMEDOUT;
  }
  return 0;
}

void keel::test::fail_queue_pairs() {
  const std::lock_guard guard(state().mutex);
  ibv_qp_attr wanted{};
  wanted.qp_state = IBV_QPS_ERR;
  for (const auto& [queue_pair, ballast] : state().queue_pairs)
    VERBS(ibv_modify_qp)(queue_pair, &wanted, IBV_QP_STATE);
}

void keel::test::raise_event(int type, unsigned port) {
  const std::lock_guard guard(state().mutex);
  const ib_uverbs_async_event_desc event{port, static_cast<uint32_t>(type), 0};
  for (const auto& [context, pipe] : state().event_pipes)
    if (write(pipe, &event, sizeof event) != sizeof event) std::abort();
}

void keel::test::remove_devices() {
  raise_event(IBV_EVENT_DEVICE_FATAL);
  const std::lock_guard guard(state().mutex);
  for (const auto& [context, pipe] : std::exchange(state().event_pipes, {})) {
    struct stat facts {};
    fstat(pipe, &facts);
    state().removed.push_back(facts.st_ino);
    close(pipe);
  }
}

size_t keel::test::watchers_of_removed_devices() {
  size_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fdinfo")) {
    std::ifstream facts(entry.path());
    for (std::string line; std::getline(facts, line);)
      if (const size_t place = line.find(" ino:");
          line.starts_with("tfd:") && place != std::string::npos)
        count +=
            std::ranges::count(state().removed, std::stoull(line.substr(place + 5), nullptr, 16));
  }
  return count;
}

#include "inspect/status.h"

#include <rdma/fi_ext_keel.h>

#include <cstring>

#include "base/whoami.h"

namespace keel::inspect {
namespace {

template <class Record>
void put_record(std::string& bytes, const Record& record) {
  // Padding would carry bytes of the process's memory.
  static_assert(std::has_unique_object_representations_v<Record>);
  bytes.append(reinterpret_cast<const char*>(&record), sizeof record);
}

template <class Record>
void put_list(std::string& bytes, const std::vector<Record>& list) {
  put_record(bytes, uint64_t{list.size()});
  for (const Record& record : list) put_record(bytes, record);
}

template <class Record>
bool take_record(std::string_view& bytes, Record& record) {
  if (bytes.size() < sizeof record) return false;
  std::memcpy(static_cast<void*>(&record), bytes.data(), sizeof record);
  bytes.remove_prefix(sizeof record);
  return true;
}

template <class Record>
bool take_list(std::string_view& bytes, std::vector<Record>& list) {
  uint64_t count = 0;
  if (!take_record(bytes, count) || count > bytes.size() / sizeof(Record)) return false;
  list.resize(count);
  for (Record& record : list) take_record(bytes, record);
  return true;
}

}  // namespace

std::string Status::encode() const {
  std::string bytes;
  put_record(bytes, summary);
  put_list(bytes, operations);
  put_list(bytes, peers);
  put_list(bytes, routes);
  put_list(bytes, contacts);
  return bytes;
}

std::optional<Status> Status::decode(std::string_view bytes) {
  Status status;
  if (!take_record(bytes, status.summary) || !take_list(bytes, status.operations) ||
      !take_list(bytes, status.peers) || !take_list(bytes, status.routes) ||
      !take_list(bytes, status.contacts) || !bytes.empty())
    return {};
  // Times are subtracted, which must not overflow.
  const auto is_time = [](Nanos time) { return time >= 0; };
  Summary& own = status.summary;
  bool is_good = own.mpi <= Mpi::intel_mpi && is_time(own.time) && is_time(own.away) &&
                 is_time(own.waited) && is_time(own.worked) && is_time(own.computed_beside);
  make_printable(own.host);
  for (const Operation& operation : status.operations)
    is_good = is_good && operation.kind <= Operation::transfer;
  for (Peer& peer : status.peers) {
    is_good = is_good && is_time(peer.waited_for);
    make_printable(peer.host);
  }
  for (Route& route : status.routes) {
    is_good = is_good && route.path <= FI_KEEL_PATH_TCP && route.state <= Route::cut;
    make_printable(route.host);
  }
  return is_good ? std::optional(std::move(status)) : std::nullopt;
}

}  // namespace keel::inspect

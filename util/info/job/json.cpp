#include "info/job/output.h"
#include "info/survey.h"

namespace keel::info::job {
namespace {

Json number_of(const Job& job, Index each) {
  return each != kAnyMember && job.members[each].number >= 0 ? Json(job.members[each].number)
                                                             : Json();
}

Json measured(double value) { return value > 0 ? Json(value) : Json(); }

Json json_of(const Job& job, const std::vector<Operation>& operations) {
  constexpr const char* kKinds[] = {"receive", "message", "send", "transfer"};
  Json list = Json::array();
  for (const Operation& each : operations) {
    const std::optional<inspect::MpiTag> decoded = each.decoded();
    const bool is_collective = decoded && decoded->collective != nullptr;
    list.push_back(
        {{"operation", decoded && decoded->is_acknowledgement ? "send" : kKinds[each.kind]},
         {"peer", number_of(job, each.peer)},
         {"tag", each.has_tag ? Json(format("0x%llx", static_cast<unsigned long long>(each.tag)))
                              : Json()},
         {"mpi_tag", decoded && decoded->tag && !is_collective ? Json(*decoded->tag) : Json()},
         {"communicator", decoded ? Json(decoded->communicator) : Json()},
         {"collective", is_collective ? Json(decoded->collective) : Json()}});
  }
  return list;
}

Json json_of(const Job& job, Index index) {
  const Member& member = job.members[index];
  Json json{{"rank", number_of(job, index)},
            {"host", member.host},
            {"pid", member.pid != 0 ? Json(member.pid) : Json()},
            {"state", name_of(member.state)},
            {"late", member.is_late}};
  if (member.has_answered())
    json.update({{"away_s", member.seconds_away},
                 {"messages_sent", member.total.messages_sent},
                 {"messages_received", member.total.messages_received},
                 {"bytes_sent", member.total.bytes_sent},
                 {"bytes_received", member.total.bytes_received},
                 {"rma_operations", member.rma_operations},
                 {"peers_failed", member.peers_failed},
                 {"outages_survived", member.outages_survived},
                 {"awaited", json_of(job, member.awaited)},
                 {"unexpected", json_of(job, member.unexpected)}});
  if (member.shares) {
    json.update({{"messages_per_s", member.messages_per_second},
                 {"bytes_sent_per_s", member.sent_per_second},
                 {"bytes_received_per_s", member.received_per_second},
                 {"waiting", member.shares->waiting},
                 {"waiting_for", Json::array()}});
    for (const auto& [other, share] : member.shares->waiting_for)
      json["waiting_for"].push_back({{"peer", number_of(job, other)}, {"share", share}});
  }
  Json& flows = json["sent_to"] = Json::array();
  for (const auto& [other, flow] : member.sent_to)
    flows.push_back({{"peer", number_of(job, other)},
                     {"messages", flow.messages},
                     {"bytes", flow.bytes},
                     {"bytes_per_s", flow.bytes_per_second}});
  return json;
}

Json json_of(const Route& route) {
  return {{"hosts", route.hosts},
          {"addresses", route.ips[0].empty() ? Json() : Json(route.ips)},
          {"path", path_of(route)},
          {"bytes", route.bytes},
          {"bytes_per_s", route.bytes_per_second},
          {"transfer_bytes_per_s", measured(route.speed)},
          {"round_trip_s", measured(route.round_trip)},
          {"retransmissions", route.round_trip > 0 ? Json(route.retransmissions) : Json()},
          {"recoveries", route.recoveries},
          {"slow", route.slowness.empty() ? Json() : Json(route.slowness)}};
}

}  // namespace

std::string as_json(const Job& job, const Diagnosis& diagnosis) {
  Json json{{"findings", Json::array()},
            {"notes", diagnosis.notes},
            {"mpi", job.mpi != inspect::Mpi::unknown ? Json(inspect::name_of(job.mpi)) : Json()},
            {"has_ranks", job.has_ranks},
            {"missing_ranks", job.missing_ranks},
            {"ranks", Json::array()},
            {"routes", Json::array()}};
  for (const Finding& finding : diagnosis.findings) {
    Json ranks = Json::array();
    for (const Index each : finding.members) ranks.push_back(number_of(job, each));
    json["findings"].push_back({{"kind", finding.kind}, {"text", finding.text}, {"ranks", ranks}});
  }
  for (Index each = 0; each < job.members.size(); ++each)
    json["ranks"].push_back(json_of(job, each));
  for (const Route& route : job.routes) json["routes"].push_back(json_of(route));
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace keel::info::job

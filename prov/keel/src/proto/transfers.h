// Moves large payloads, for messages and RMA alike: directly where a link can, else in packets.
//
// The sink decides. It may read the bytes, have the source push them, or do half of each. When
// direct access fails at any point, the same range is sent in packets.
#pragma once

#include "base/id_table.h"
#include "base/pool.h"
#include "proto/courier.h"
#include "proto/reporter.h"

namespace keel::proto {

class Transfers {
 public:
  Transfers(Courier& courier, Reporter& reporter, const Settings& settings, Stats& stats)
      : courier_(courier), reporter_(reporter), settings_(settings), stats_(stats) {}

  // These two take over an operation's buffers and report.
  void offer(Peer& peer, Operation& operation);
  void request_read(Peer& peer, Operation& operation);

  // Takes the first `size` bytes of what was offered. `just_arrived` says that no packet has
  // followed the offer yet.
  void accept(Peer& peer, const Offer& offer, const IoList& into, size_t size, const Report& report,
              bool just_arrived, const RegionSet& regions = {});
  void serve_read(Peer& peer, const Pull& pull, const IoList& from, const Report& report,
                  const RegionSet& regions);

  void on_pull(Peer& peer, const Packet& packet);
  void on_data(Peer& peer, const Packet& packet);
  void on_pushed(Peer& peer, const Packet& packet);
  void on_done(Peer& peer, const Packet& packet);
  // For an injected message whose offer has been accepted already.
  void on_bequest(Peer& peer, const Packet& packet);
  void direct_finished(Transfer& transfer);

  // Sends some of what sinks have asked for. Returns how many packets went.
  unsigned stream(Peer& peer);
  // Reads what a source has stopped sending, as one that is computing does.
  void take_over_stalled();
  bool is_pulling() const { return !pulling_.empty(); }

  // Sends the payload of injected messages that are still on offer, before the endpoint closes.
  void bequeath(Peer& peer);
  // Ends the transfers that use a region. Returns false while the device still works on one.
  bool revoke(Peer& peer, const memory::Region& region);
  // Without a cause, nothing is reported.
  void end_all(Peer& peer, const Error& cause);

  const CopyPlanner& planner() const { return offer_planner_; }

 private:
  template <class T>
  T& begin(Pool<T>& pool, Peer& peer, const IoList& data, const Report& report);
  template <class T>
  T* find(Peer& peer, uint64_t id);
  static void mark_own(Transfer& transfer, bool is_rma);
  void finish(Transfer& transfer, const Error& cause = {});
  void destroy(Transfer& transfer);
  template <class Head>
  void announce(Peer& peer, const PacketHeader& header, const Head& head,
                const Operation& operation);

  static void lead(Source& source);
  static bool send_chunk(Source& source, Kind kind, Range range);
  void push(Source& source, const Pull& pull);

  void plan(Sink& sink, CopyPlanner& planner, size_t methods);
  void collect_written(Peer& peer);
  void pull(Sink& sink, Range range);
  void pulled(Sink& sink);
  void advance(Sink& sink);
  Direct read(Sink& sink, Range range);
  bool take_over(Sink& sink);

  Courier& courier_;
  Reporter& reporter_;
  const Settings& settings_;
  Stats& stats_;
  Pool<Source> sources_;
  Pool<Sink> sinks_;
  IdTable<Transfer> ids_;
  List<Peer, &Peer::in_pulling> pulling_;
  // Apart, because the target of a read does the single copy, not the sink.
  CopyPlanner offer_planner_;
  CopyPlanner read_planner_;
};

}  // namespace keel::proto

// What keel-info --job makes of answers that are made up: of large jobs, and of moments that a real
// one does not hold still for.
#include "fabtests/harness/runner.h"
#include "info/job/output.h"

namespace keel::info::job {
namespace {

// Each rank has polled in vain for a second. Its endpoint's id is its rank plus 1.
struct MadeUp {
  MadeUp(int ranks, int on_each_host, inspect::Mpi mpi = inspect::Mpi::open_mpi) : all(ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      Status::Summary own{.id = rank + 1U,
                          .process = rank + 1U,
                          .pid = 100 + rank,
                          .rank = rank,
                          .ranks = ranks,
                          .mpi = mpi};
      format("node%d", rank / on_each_host).copy(own.host.data(), own.host.size());
      all[rank].earlier.emplace().summary = own;
      own.time = own.waited = kSecond;
      all[rank].status.emplace().summary = own;
    }
  }

  Status& operator[](int rank) { return *all[rank].status; }
  void receives(int rank, int from, uint64_t tag = 42) {
    (*this)[rank].operations.push_back({from + 1U, tag, 0, Status::Operation::receive, 1});
  }
  void computes(int rank) {
    (*this)[rank].summary.waited = 0;
    (*this)[rank].summary.away = 41 * kSecond;
  }
  void ring() {
    for (int rank = 0; rank < std::ssize(all); ++rank)
      receives(rank, (rank + 1) % static_cast<int>(all.size()));
  }
  std::string shown(std::string (*form)(const Job&, const Diagnosis&) = nullptr) const {
    Endpoints endpoints;
    for (size_t rank = 0; rank < all.size(); ++rank) endpoints[rank + 1] = &all[rank];
    Job job(endpoints, {});
    const Diagnosis diagnosis(job);
    return form != nullptr ? form(job, diagnosis) : as_text(job, diagnosis, {23});
  }
  std::string answer() const { return shown().substr(0, shown().find('\n')); }

  std::vector<Endpoint> all;
};

}  // namespace

TEST(a_thousand_ranks_fit_on_a_screen_with_their_outliers_named) {
  MadeUp job(1000, 8);
  for (int rank = 0; rank < 1000; ++rank) {
    job[rank].summary.traffic.bytes_sent = uint64_t{1} << (rank % 40);
    job[rank].routes.push_back({.host = job[(rank + 8) % 1000].summary.host,
                                .bytes_received = 1,
                                .speed = rank / 8 == 5 ? 1000U : 9000U,
                                .path = FI_KEEL_PATH_TCP});
  }
  job[777].summary.waited = kSecond / 100;
  const std::string text = job.shown();
  CHECK_HAS(text,
            "late: rank 777 (node97, pid 877) waits 1% of the time, where most wait 100%\n"
            "slow: the cable between node5 and node6; a large transfer gets 1 kB/s, where others "
            "get 9 kB/s\n");
  CHECK_HAS(text, "\n777 ");
  CHECK_HAS(text, "\nnode5 node6 ");
  CHECK_THAT(std::ranges::count(text, '\n'), <=, 23);
  CHECK_THAT(job.shown(as_html).size(), <, 100000);

  MadeUp ring(1000, 8);
  ring.ring();
  CHECK_EQ(ring.answer(),
           "deadlock: rank 0 -> 1 -> 2 -> 3 -> ... -> 999 -> 0 (1000 in all); each waits in a "
           "receive with tag 42");
  CHECK_THAT(std::ranges::count(ring.shown(), '\n'), <=, 6);
}

TEST(a_cycle_is_no_deadlock_while_anything_can_end_it) {
  const auto answer_after = [](auto change) {
    MadeUp job(3, 1);
    job.receives(0, 1);
    job.receives(1, 0);
    job.computes(2);
    change(job);
    return job.answer();
  };
  CHECK_EQ(answer_after([](MadeUp&) {}),
           "deadlock: rank 0 -> 1 -> 0; each waits in a receive with tag 42");
  for (const int source : {2, -1})
    CHECK_EQ(answer_after([&](MadeUp& job) { job.receives(1, source); }),
             "ranks 0-1 wait in a receive with tag 42 for rank 2 (node2, pid 102), which has not "
             "called MPI for 41 s");
  CHECK_HAS(answer_after([](MadeUp& job) { job[1].summary.traffic.messages_sent = 1; }),
            "which is at work");
  CHECK_HAS(answer_after([](MadeUp& job) { job[1].summary.waited = kSecond / 10; }),
            "which is at work");
  CHECK_HAS(answer_after([](MadeUp& job) { job[1].summary.computed_beside = kSecond; }),
            "standstill: rank 0 -> 1 -> 0");
  // A message that was sent before the first look is still on its way.
  CHECK_HAS(answer_after([](MadeUp& job) {
              job[0].peers.push_back({.id = 2, .traffic = {.messages_sent = 1}});
            }),
            "rank 0 waits in a receive with tag 42 for rank 1 (node1, pid 101), which is in the "
            "middle of a transfer");
  CHECK_HAS(answer_after([](MadeUp& job) {
              job[0].peers.push_back({.id = 2, .trouble = inspect::Trouble::out_of_reach});
            }),
            "for rank 1 (node1, pid 101), which is running, but cut off");
}

TEST(work_between_polls_makes_a_cycle_only_a_standstill) {
  MadeUp job(2, 1);
  job.ring();
  job[1].summary.waited = job[1].summary.worked = kSecond / 2;
  CHECK_HAS(job.answer(), "standstill: rank 0 -> 1 -> 0");
}

TEST(a_wait_for_anyone_is_a_deadlock_only_if_all_ranks_are_known_and_none_runs) {
  MadeUp job(3, 1);
  job.receives(0, -1);
  job.receives(1, 0);
  job.receives(2, 0);
  CHECK_HAS(job.answer(), "deadlock: nothing is on its way to ranks 0-2");
  job[0].summary.ranks = 4;
  CHECK_HAS(job.answer(), "ranks 0-2 wait in a receive with tag 42 for anyone, perhaps");
  job.computes(1);
  job[0].peers.push_back(
      {.id = 3, .host = {"node2"}, .pid = 102, .rank = 2, .trouble = inspect::Trouble::closed});
  job.all[2] = {};
  job.all[2].silence = Silence::gone;
  CHECK_HAS(job.shown(), "rank 0 waits in a receive with tag 42 for rank 1 ");
}

TEST(waits_within_a_node_of_mpich_are_inferred_and_said_to_be) {
  MadeUp job(8, 4, inspect::Mpi::mpich);
  CHECK_EQ(job.answer(), "all are in a call, and keel sees no traffic or wait");
  job.receives(3, 4);
  job.receives(7, 0);
  CHECK_HAS(job.shown(),
            "likely deadlock: rank 0 -> ... -> 3 -> 4 -> ... -> 7 -> 0; ranks 3, 7 wait in a "
            "receive with tag 42; ranks 0, 4 wait within a node");
  CHECK_HAS(job.shown(), "note: MPICH keeps traffic within a node to itself");
  job.computes(5);
  CHECK_HAS(job.answer(),
            "ranks 0-4, 6-7 wait in a receive with tag 42 for rank 5 (node1, pid 105)");
}

TEST(a_cable_is_also_slow_by_its_round_trip_or_its_losses) {
  MadeUp job(3, 1);
  for (int rank = 0; rank < 3; ++rank)
    job[rank].routes.push_back(
        {.host = job[(rank + 1) % 3].summary.host,
         .least_round_trip = rank == 1 ? 2 * kMillisecond : 50 * kMicrosecond,
         .segments = 1000,
         .retransmissions = rank == 2 ? 30U : 10U,
         .path = FI_KEEL_PATH_TCP});
  CHECK_HAS(job.shown(),
            "slow: the cable between node0 and node2; 30 of 1 k segments were sent again\n"
            "slow: the cable between node1 and node2; a round trip takes at least 2 ms, where "
            "others take 50 us\nall ");
}

TEST(a_rank_that_nobody_knows_is_said_to_be_missing) {
  MadeUp job(2, 1);
  job[0].summary.ranks = 5;
  CHECK_HAS(job.shown(), "note: no rank that has answered has heard from rank 2-4;");
}

TEST(a_host_name_stays_text_in_every_form) {
  MadeUp job(2, 1);
  job.receives(0, 1);
  job.computes(1);
  job[0].routes.push_back({.host = job[1].summary.host = {R"(<b>"\'&%s%n)"}});
  CHECK_HAS(job.answer(), R"((<b>"\'&%s%n, pid 101))");
  CHECK_HAS(job.shown(as_json), R"("host": "<b>\"\\'&%s%n")");
  CHECK_HAS(job.shown([](const Job& shown, const Diagnosis&) { return as_prometheus(shown); }),
            R"(keel_rank_up{rank="1",host="<b>\"\\'&%s%n",pid="101"} 1)");
  CHECK_HAS(job.shown(as_html), R"(&lt;b&gt;&quot;\&#39;&amp;%s%n)");
  CHECK(job.shown(as_html).find("<b>") == std::string::npos);
}

}  // namespace keel::info::job

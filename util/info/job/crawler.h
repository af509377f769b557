// Finds a job's endpoints, and asks them all at once. Each answer names more of them.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>

#include "base/event_set.h"
#include "info/job/endpoint.h"
#include "transport/tcp/routes.h"

namespace keel::info::job {

class Crawler {
 public:
  // A PID of 0 means this user's first job here. Throws if there is no such job.
  Crawler(pid_t pid, uint16_t most_peers);

  // Asks every member, no sooner than a second after the last look began. An endpoint that is
  // known to be silent is not waited for again.
  void look();

  // True if every member that has ever answered is gone.
  bool has_job_ended() const;
  Endpoints members() const;
  // This user's processes here that are not of the job.
  std::set<pid_t> outsiders() const;

 private:
  struct Entry;
  // One connection. An endpoint on another node gets one at each of its addresses.
  struct Query {
    Entry& entry;
    UniqueFd socket;
    inspect::Question question;
    bool has_asked;
    std::string answer{};
  };
  struct Entry : Endpoint {
    uint64_t id = 0;
    bool is_member = false;
    bool asks_as_owner = false;
    // Reset at each look.
    bool was_asked_again = false;
    std::list<Query> queries;
    Nanos answered_at = 0;
    // Set while the look waits for this endpoint's answer.
    std::optional<Nanos> deadline;
    // The cause of silence that the failed queries suggest.
    Silence evidence = Silence::unreachable;
  };

  void find_local();
  bool find_seed();
  void plan_next_look();
  void join(Entry& entry);
  void learn_from(const Status& status);
  bool names_a_member(const Status& status) const;

  inspect::Question question_for(const Entry& entry) const;
  void ask(Entry& entry);
  void ask_again(Entry& entry);
  void ask_here(Entry& entry);
  void ask_by_tcp(Entry& entry);
  void add_query(Entry& entry, UniqueFd socket, const inspect::Question& question, bool has_asked);
  void advance(Query& query);
  void take_answer(Query& query);
  void hang_up(Entry& entry);
  void settle(Entry& entry, Silence silence, std::string reason = {});
  void give_up_overdue();
  bool is_awaiting() const;

  const pid_t pid_;
  const uint16_t most_peers_;
  const size_t most_queries_;
  std::optional<tcp::Routes> routes_;
  EventSet events_;
  // By descriptor.
  std::map<int, Query*> queries_;
  std::map<uint64_t, Entry> entries_;
  std::deque<Entry*> to_ask_;
  // In the order of their deadlines. Some have been settled since.
  std::deque<Entry*> awaited_;
  // The ids of the members' directories; and the size and id of the largest.
  std::set<uint64_t> directories_;
  std::pair<size_t, uint64_t> largest_directory_{};
  std::optional<uid_t> user_;
  std::optional<Nanos> last_look_;
};

}  // namespace keel::info::job

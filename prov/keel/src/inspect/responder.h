// Answers keel-info's questions: on the endpoint's abstract socket if the kernel says that they
// come from this user or root, and on its TCP port if they have a look key.
#pragma once

#include <list>

#include "base/whoami.h"
#include "core/worker.h"
#include "inspect/status.h"

namespace keel::inspect {

class Neighbours;

class Responder final : core::Inspector {
 public:
  // An endpoint works without one, so this does not throw. It needs the worker's lock.
  Responder(core::Worker& worker, const core::Resources& resources, Mpi mpi) noexcept;
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;
  ~Responder();

 private:
  // The worker never waits for one, so a slow one is kept.
  struct Asker {
    UniqueFd socket;
    Question question{};
    size_t heard = 0;
    // For one on TCP.
    std::optional<Digest> key{};
    std::string answer{};
    size_t sent = 0;
    bool is_watched = false;
  };

  void handle_events() noexcept override;
  Refusal take_question(std::span<const std::byte> question, UniqueFd& socket) override;

  void listen() noexcept;
  // Returns false if it could not.
  bool accept() noexcept;
  void add(Asker asker);
  // Returns whether the asker needs more.
  bool serve(Asker& asker) noexcept;
  void drop(std::list<Asker>::iterator asker) noexcept;
  std::string answer(const Question& question);

  core::Worker& worker_;
  const core::Resources& resources_;
  const Mpi mpi_;
  // Taken on the application's thread, since getenv on ours would race with its setenv.
  const Whoami who_;
  std::shared_ptr<Neighbours> neighbours_;
  UniqueFd listener_;
  // The oldest first.
  std::list<Asker> askers_;
};

}  // namespace keel::inspect

// Answers keel-info --inspect. A caller says nothing: it connects to the endpoint's abstract
// socket, and gets a snapshot if the kernel says that it is this user or root.
#pragma once

#include "base/whoami.h"
#include "core/worker.h"

namespace keel::ofi {

class SpareDescriptor;

class Inspection {
 public:
  // An endpoint works without one, so this does not throw.
  Inspection(core::Worker& worker, const core::Resources& resources) noexcept;
  Inspection(const Inspection&) = delete;
  Inspection& operator=(const Inspection&) = delete;

 private:
  void listen() noexcept;
  void answer_calls() noexcept;
  // Returns false if it could not take the call.
  bool answer_call() const noexcept;

  core::Worker& worker_;
  const core::Resources& resources_;
  // Taken on the application's thread, since getenv on ours would race with its setenv.
  const Whoami who_;
  std::shared_ptr<SpareDescriptor> spare_;
  UniqueFd listener_;
};

}  // namespace keel::ofi

// Starting threads and waiting for them.
#pragma once

#include <functional>
#include <thread>

namespace keel {

// The thread blocks every signal, so the application's handlers never run on it.
std::thread start_thread(const char* name, std::function<void()> body);

// Waits ever more politely: it spins, then yields, then sleeps, since a yield does not let a
// thread of lower priority run.
class Backoff {
 public:
  void pause();

 private:
  unsigned rounds_ = 0;
};

// Marks the calling thread as one on which the application expects none of its code to run.
// Returns false if that fails.
bool become_background_thread() noexcept;
bool is_background_thread() noexcept;

// Asks that the calling thread be woken on time, and ahead of a thread that computes on its core.
void ask_for_prompt_wakeups() noexcept;

}  // namespace keel

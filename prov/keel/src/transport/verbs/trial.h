// Tries what keel means to use of a device, on a queue pair that is connected to itself. A driver
// may report what it cannot do, or accept a request and ignore its flags.
#pragma once

namespace keel::verbs {

class Device;

struct alignas(4) Abilities {
  bool were_tried = false;
  bool sends_inline = false;
  bool has_windows = false;
  // A completion queue can be armed for solicited messages alone.
  bool wakes_selectively = false;
};

// Throws if it cannot make its queues, as in a shortage.
Abilities try_device(Device& device);

}  // namespace keel::verbs

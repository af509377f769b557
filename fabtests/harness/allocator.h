// An allocator that returns memory to the kernel as eagerly as can be.
#pragma once

namespace keel::test {

// From now on, every `new` and `delete` of the process discards this page. Null ends that.
void discard_on_every_allocation(void* page);
// How often that has happened.
unsigned long discards_by_allocator();

}  // namespace keel::test

// Atomic operations, which only the owner of a region carries out.
#pragma once

#include <cstddef>

namespace keel::proto {

enum class AtomicForm { plain, fetching, comparing };

// The datatype and operation are plain numbers, since newer headers and peers may send any.

// Returns 0 for an unknown datatype.
size_t datatype_size(unsigned datatype);
bool is_valid_atomic(unsigned datatype, unsigned operation, AtomicForm form);
bool is_comparison(unsigned operation);

struct AtomicArguments {
  std::byte* target;
  // `operand`, `compare` and `result` may be null if the operation has none. None needs alignment.
  const std::byte* operand;
  const std::byte* compare;
  std::byte* result;
  size_t size;
};

// Each element is atomic with respect to every endpoint of this process; an aligned element of
// up to 8 bytes also with respect to the processor's own atomics.
void apply_atomic(unsigned datatype, unsigned operation, const AtomicArguments& arguments);

}  // namespace keel::proto

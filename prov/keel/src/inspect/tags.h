// What an MPI means by the 64 bits of a libfabric tag.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace keel::inspect {

// MVAPICH counts as MPICH.
enum class Mpi : uint8_t { unknown, open_mpi, mpich, intel_mpi };

// The MPI in whose library that code is.
Mpi mpi_at(const void* code) noexcept;
const char* name_of(Mpi mpi);

struct MpiTag {
  // Nothing if the layout is not known, or these bits are not of a message between ranks.
  static std::optional<MpiTag> decode(Mpi mpi, uint64_t bits, uint64_t ignore = 0);

  // As in "tag 7", "any tag" and "MPI_Barrier". The second adds the communicator.
  std::string name() const;
  std::string text() const;

  // The MPI's own number for it. MPI_COMM_WORLD has 0.
  uint32_t communicator = 0;
  // Nothing for MPI_ANY_TAG.
  std::optional<int32_t> tag{};
  // Null for a message of the application's.
  const char* collective = nullptr;
  // A synchronous send waits for this message from its receiver.
  bool is_acknowledgement = false;
};

// As in "tag 7 on MPI_COMM_WORLD", or else in hexadecimal.
std::string tag_text(Mpi mpi, uint64_t bits, uint64_t ignore = 0);

// The one thing by which a message misses a receive, the likeliest mistake first. Any other pair is
// `far`, and so is one with an MPI's own message in it.
enum class Miss : uint8_t { communicator, source, tag, far };
Miss find_miss(Mpi mpi, uint64_t sent, uint64_t wanted, uint64_t ignore, bool is_right_source);
const char* name_of(Miss miss);

}  // namespace keel::inspect

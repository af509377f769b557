#include "inspect/tags.h"

#include <dlfcn.h>

#include <cinttypes>

#include "base/error.h"

namespace keel::inspect {
namespace {

struct TagField {
  uint64_t mask() const { return ((uint64_t{1} << width) - 1) << shift; }
  uint64_t of(uint64_t bits) const { return (bits & mask()) >> shift; }

  unsigned shift;
  unsigned width;
};

struct TagLayout {
  TagField tag;
  TagField context;
  TagField source;
  TagField acknowledgement;
  // These only say how the message is sent.
  TagField protocol;
};

// The first two are from the sources of Open MPI 4.1 and 5, and MPICH 4 and 5. Intel MPI 2021's is
// from the tags that it was seen to send.
constexpr TagLayout kOpenMpiTags{{0, 32}, {34, 30}, {}, {33, 1}, {32, 1}};
constexpr TagLayout kMpichTags{{0, 31}, {31, 20}, {}, {51, 1}, {52, 4}};
constexpr TagLayout kIntelTags{{0, 20}, {20, 20}, {40, 20}, {60, 1}, {61, 2}};

struct Collective {
  int32_t in_open_mpi;
  int32_t in_mpich;
  const char* name;
};
constexpr Collective kCollectives[] = {
    {-16, 1, "MPI_Barrier"},    {-17, 2, "MPI_Bcast"},      {-19, 3, "MPI_Gather"},
    {-20, 4, "MPI_Gatherv"},    {-25, 5, "MPI_Scatter"},    {-26, 6, "MPI_Scatterv"},
    {-10, 7, "MPI_Allgather"},  {-11, 8, "MPI_Allgatherv"}, {-13, 9, "MPI_Alltoall"},
    {-14, 10, "MPI_Alltoallv"}, {-21, 11, "MPI_Reduce"},    {-12, 14, "MPI_Allreduce"}};

// Intel MPI gives its collectives other collectives' tags.
const char* collective_of(Mpi mpi, std::optional<int32_t> tag) {
  for (const Collective& each : kCollectives)
    if (mpi != Mpi::intel_mpi && tag == (mpi == Mpi::open_mpi ? each.in_open_mpi : each.in_mpich))
      return each.name;
  return "a collective";
}

}  // namespace

// A library's handle finds symbols in those that it needs too, and even if Python has loaded it
// apart. The program itself has no name by which to open it.
Mpi mpi_at(const void* code) noexcept {
  Dl_info place{};
  if (dladdr(code, &place) == 0) return Mpi::unknown;
  void* library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const auto has = [&](const char* symbol) {
    return library != nullptr && dlsym(library, symbol) != nullptr;
  };
  const Mpi mpi = has("ompi_mpi_comm_world")        ? Mpi::open_mpi
                  : has("I_MPI_Check_image_status") ? Mpi::intel_mpi
                  : has("MPIR_Dup_fn")              ? Mpi::mpich
                                                    : Mpi::unknown;
  if (library != nullptr) dlclose(library);
  // The application must not find our errors.
  dlerror();
  return mpi;
}

const char* name_of(Mpi mpi) {
  return mpi == Mpi::open_mpi    ? "Open MPI"
         : mpi == Mpi::mpich     ? "MPICH"
         : mpi == Mpi::intel_mpi ? "Intel MPI"
                                 : "";
}

std::optional<MpiTag> MpiTag::decode(Mpi mpi, uint64_t bits, uint64_t ignore) {
  if (mpi == Mpi::unknown) return {};
  const TagLayout& layout =
      mpi == Mpi::open_mpi ? kOpenMpiTags : (mpi == Mpi::mpich ? kMpichTags : kIntelTags);
  // An MPI that was built or set for another layout ignores other bits.
  const uint64_t may_ignore = layout.tag.mask() | layout.source.mask() | layout.protocol.mask();
  if ((ignore & ~may_ignore) != 0 ||
      (bits & ~(may_ignore | layout.context.mask() | layout.acknowledgement.mask())) != 0)
    return {};
  MpiTag decoded{static_cast<uint32_t>(layout.context.of(bits))};
  if (layout.tag.of(ignore) % 2 == 0) decoded.tag = static_cast<int32_t>(layout.tag.of(bits));
  decoded.is_acknowledgement = layout.acknowledgement.of(bits) != 0;
  if (mpi == Mpi::open_mpi ? decoded.tag.value_or(0) < 0 : decoded.communicator % 2 != 0)
    decoded.collective = collective_of(mpi, decoded.tag);
  // MPICH gives each communicator 16 contexts: for collectives, within nodes, and between them.
  if (mpi != Mpi::open_mpi) decoded.communicator /= 16;
  return decoded;
}

std::string MpiTag::name() const {
  return collective != nullptr ? collective : tag ? format("tag %d", *tag) : "any tag";
}

std::string MpiTag::text() const {
  return (is_acknowledgement ? "the answer to a synchronous send with " : "") + name() +
         (communicator == 0 ? " on MPI_COMM_WORLD" : format(" on communicator %u", communicator));
}

std::string tag_text(Mpi mpi, uint64_t bits, uint64_t ignore) {
  if (const std::optional<MpiTag> decoded = MpiTag::decode(mpi, bits, ignore))
    return decoded->text();
  return format("tag 0x%" PRIx64, bits) +
         (ignore != 0 ? format(" and ignores 0x%" PRIx64, ignore) : "");
}

Miss find_miss(Mpi mpi, uint64_t sent, uint64_t wanted, uint64_t ignore, bool is_right_source) {
  const std::optional<MpiTag> message = MpiTag::decode(mpi, sent);
  const std::optional<MpiTag> receive = MpiTag::decode(mpi, wanted, ignore);
  bool is_right_tag = ((sent ^ wanted) & ~ignore) == 0;
  if (message && receive) {
    for (const MpiTag& each : {*message, *receive})
      if (each.collective != nullptr || each.is_acknowledgement) return Miss::far;
    is_right_tag = !receive->tag || receive->tag == message->tag;
    if (message->communicator != receive->communicator)
      return is_right_source && is_right_tag ? Miss::communicator : Miss::far;
  }
  return is_right_source == is_right_tag ? Miss::far : is_right_tag ? Miss::source : Miss::tag;
}

const char* name_of(Miss miss) {
  return miss == Miss::communicator ? "communicator" : miss == Miss::source ? "source" : "tag";
}

}  // namespace keel::inspect

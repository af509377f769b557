#include "proto/atomics.h"

#include <rdma/fi_domain.h>

#include <atomic>
#include <bit>
#include <boost/integer.hpp>
#include <complex>
#include <cstring>
#include <mutex>
#include <type_traits>

#include "base/lock.h"

namespace keel::proto {
namespace {

template <class T>
constexpr bool kIsComplex = requires(T value) {
  value.imag();
};
template <class T>
constexpr bool kIsInteger = !kIsComplex<T> && !std::is_floating_point_v<T>;

// Integers wrap around, which signed and promoted arithmetic would not promise.
template <class T>
using Arithmetic =
    std::conditional_t<kIsInteger<T>, std::conditional_t<sizeof(T) <= 8, uint64_t, __uint128_t>, T>;

template <class T>
T combine(unsigned operation, T old, T operand, T compare) {
  const auto truth = [](T value) { return value != T{}; };
  switch (operation) {
    case FI_SUM:
      return static_cast<T>(Arithmetic<T>(old) + Arithmetic<T>(operand));
    case FI_PROD:
      return static_cast<T>(Arithmetic<T>(old) * Arithmetic<T>(operand));
    case FI_LOR:
      return T(truth(old) || truth(operand));
    case FI_LAND:
      return T(truth(old) && truth(operand));
    case FI_LXOR:
      return T(truth(old) != truth(operand));
    case FI_ATOMIC_WRITE:
      return operand;
    case FI_CSWAP:
      return compare == old ? operand : old;
    case FI_CSWAP_NE:
      return compare != old ? operand : old;
    default:
      break;
  }
  if constexpr (!kIsComplex<T>) {
    const bool swaps =
        (operation == FI_MIN && operand < old) || (operation == FI_MAX && operand > old) ||
        (operation == FI_CSWAP_LE && compare <= old) ||
        (operation == FI_CSWAP_LT && compare < old) ||
        (operation == FI_CSWAP_GE && compare >= old) || (operation == FI_CSWAP_GT && compare > old);
    if (swaps) return operand;
  }
  if constexpr (kIsInteger<T>) {
    if (operation == FI_BOR) return static_cast<T>(old | operand);
    if (operation == FI_BAND) return static_cast<T>(old & operand);
    if (operation == FI_BXOR) return static_cast<T>(old ^ operand);
    if (operation == FI_MSWAP) return static_cast<T>((operand & compare) | (old & ~compare));
  }
  return old;
}

template <class T>
T load(const std::byte* base, size_t offset) {
  T value{};
  if (base != nullptr) std::memcpy(static_cast<void*>(&value), base + offset, sizeof value);
  return value;
}

// For elements that the processor cannot change in one step. All domains share this lock, because
// two of them may have registered the same memory.
OptionalLock wide_lock(true);

// Stores the element's previous bytes in `previous`.
template <class T>
void apply_one(unsigned operation, std::byte* target, T operand, T compare, std::byte* previous) {
  if constexpr (sizeof(T) <= 8) {
    if (reinterpret_cast<uintptr_t>(target) % sizeof(T) == 0) {
      using Word = typename boost::uint_t<8 * sizeof(T)>::exact;
      const std::atomic_ref word(*reinterpret_cast<Word*>(target));
      Word seen = word.load(std::memory_order_acquire);
      // Acquire and release, because applications build locks from atomic operations.
      while (operation != FI_ATOMIC_READ &&
             !word.compare_exchange_weak(
                 seen,
                 std::bit_cast<Word>(combine(operation, std::bit_cast<T>(seen), operand, compare)),
                 std::memory_order_acq_rel, std::memory_order_acquire)) {
      }
      std::memcpy(previous, &seen, sizeof seen);
      return;
    }
  }
  const std::lock_guard lock(wide_lock);
  std::memcpy(previous, target, sizeof(T));
  if (operation == FI_ATOMIC_READ) return;
  const T updated = combine(operation, load<T>(previous, 0), operand, compare);
  std::memcpy(target, &updated, sizeof updated);
}

template <class T>
void apply_all(unsigned operation, const AtomicArguments& arguments) {
  std::byte unwanted[sizeof(T)];
  for (size_t at = 0; at + sizeof(T) <= arguments.size; at += sizeof(T))
    apply_one(operation, arguments.target + at, load<T>(arguments.operand, at),
              load<T>(arguments.compare, at),
              arguments.result != nullptr ? arguments.result + at : unwanted);
}

struct Datatype {
  size_t size;
  bool is_integer;
  bool is_complex;
  void (*apply)(unsigned, const AtomicArguments&);
};

template <class T>
constexpr Datatype kDatatype{sizeof(T), kIsInteger<T>, kIsComplex<T>, apply_all<T>};

// In the order of fi_datatype.
constexpr Datatype kDatatypes[] = {
    kDatatype<int8_t>,
    kDatatype<uint8_t>,
    kDatatype<int16_t>,
    kDatatype<uint16_t>,
    kDatatype<int32_t>,
    kDatatype<uint32_t>,
    kDatatype<int64_t>,
    kDatatype<uint64_t>,
    kDatatype<float>,
    kDatatype<double>,
    kDatatype<std::complex<float>>,
    kDatatype<std::complex<double>>,
    kDatatype<long double>,
    kDatatype<std::complex<long double>>,
    kDatatype<__int128_t>,
    kDatatype<__uint128_t>,
};
static_assert(std::size(kDatatypes) == FI_UINT128 + 1);

}  // namespace

size_t datatype_size(unsigned datatype) {
  return datatype < std::size(kDatatypes) ? kDatatypes[datatype].size : 0;
}

bool is_comparison(unsigned operation) { return operation >= FI_CSWAP && operation <= FI_MSWAP; }

bool is_valid_atomic(unsigned datatype, unsigned operation, AtomicForm form) {
  if (datatype_size(datatype) == 0 || operation > FI_MSWAP) return false;
  if (is_comparison(operation) != (form == AtomicForm::comparing)) return false;
  switch (operation) {
    case FI_ATOMIC_READ:
      return form == AtomicForm::fetching;
    case FI_BOR:
    case FI_BAND:
    case FI_BXOR:
    case FI_MSWAP:
      return kDatatypes[datatype].is_integer;
    case FI_MIN:
    case FI_MAX:
    case FI_CSWAP_LE:
    case FI_CSWAP_LT:
    case FI_CSWAP_GE:
    case FI_CSWAP_GT:
      return !kDatatypes[datatype].is_complex;
    default:
      return true;
  }
}

void apply_atomic(unsigned datatype, unsigned operation, const AtomicArguments& arguments) {
  kDatatypes[datatype].apply(operation, arguments);
}

}  // namespace keel::proto

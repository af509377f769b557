#include "proto/atomics.h"

#include <rdma/fi_domain.h>

#include <complex>
#include <cstring>
#include <thread>
#include <vector>

#include "fabtests/harness/runner.h"

using namespace keel::proto;

namespace {

struct Example {
  fi_op operation;
  int target;
  int operand;
  int compare;
  int result;
};

constexpr Example kExamples[] = {
    {FI_MIN, 5, 3, 0, 3},         {FI_MIN, 3, 5, 0, 3},          {FI_MAX, 5, 3, 0, 5},
    {FI_MAX, 3, 5, 0, 5},         {FI_SUM, 5, 3, 0, 8},          {FI_PROD, 5, 3, 0, 15},
    {FI_LOR, 0, 4, 0, 1},         {FI_LOR, 0, 0, 0, 0},          {FI_LAND, 2, 4, 0, 1},
    {FI_LAND, 2, 0, 0, 0},        {FI_LXOR, 2, 4, 0, 0},         {FI_LXOR, 0, 4, 0, 1},
    {FI_BOR, 6, 3, 0, 7},         {FI_BAND, 6, 3, 0, 2},         {FI_BXOR, 6, 3, 0, 5},
    {FI_ATOMIC_READ, 6, 3, 0, 6}, {FI_ATOMIC_WRITE, 6, 3, 0, 3}, {FI_CSWAP, 6, 3, 6, 3},
    {FI_CSWAP, 6, 3, 5, 6},       {FI_CSWAP_NE, 6, 3, 6, 6},     {FI_CSWAP_NE, 6, 3, 5, 3},
    {FI_CSWAP_LE, 6, 3, 6, 3},    {FI_CSWAP_LE, 6, 3, 7, 6},     {FI_CSWAP_LT, 6, 3, 6, 6},
    {FI_CSWAP_LT, 6, 3, 5, 3},    {FI_CSWAP_GE, 6, 3, 6, 3},     {FI_CSWAP_GE, 6, 3, 5, 6},
    {FI_CSWAP_GT, 6, 3, 6, 6},    {FI_CSWAP_GT, 6, 3, 7, 3},     {FI_MSWAP, 12, 10, 6, 10},
};

template <class T>
T apply(fi_datatype datatype, fi_op operation, T target, T operand, T compare,
        size_t misalignment = 0) {
  alignas(32) std::byte memory[2 * sizeof(T)];
  std::memcpy(memory + misalignment, &target, sizeof target);
  T fetched{};
  apply_atomic(
      datatype, operation,
      {memory + misalignment, reinterpret_cast<std::byte*>(&operand),
       reinterpret_cast<std::byte*>(&compare), reinterpret_cast<std::byte*>(&fetched), sizeof(T)});
  CHECK(fetched == target);
  std::memcpy(static_cast<void*>(&target), memory + misalignment, sizeof target);
  return target;
}

template <class T>
void check_examples(fi_datatype datatype, size_t valid_examples) {
  CHECK_EQ(datatype_size(datatype), sizeof(T));
  for (const Example& example : kExamples) {
    const AtomicForm form =
        is_comparison(example.operation) ? AtomicForm::comparing : AtomicForm::fetching;
    if (!is_valid_atomic(datatype, example.operation, form)) continue;
    --valid_examples;
    for (const size_t misalignment : {0, 1})
      CHECK(apply<T>(datatype, example.operation, T(example.target), T(example.operand),
                     T(example.compare), misalignment) == T(example.result));
  }
  CHECK_EQ(valid_examples, 0);
}

}  // namespace

TEST(every_valid_pair_of_datatype_and_operation_is_right) {
  check_examples<int8_t>(FI_INT8, 30);
  check_examples<uint8_t>(FI_UINT8, 30);
  check_examples<int16_t>(FI_INT16, 30);
  check_examples<uint16_t>(FI_UINT16, 30);
  check_examples<int32_t>(FI_INT32, 30);
  check_examples<uint32_t>(FI_UINT32, 30);
  check_examples<int64_t>(FI_INT64, 30);
  check_examples<uint64_t>(FI_UINT64, 30);
  check_examples<__int128_t>(FI_INT128, 30);
  check_examples<__uint128_t>(FI_UINT128, 30);
  check_examples<float>(FI_FLOAT, 26);
  check_examples<double>(FI_DOUBLE, 26);
  check_examples<long double>(FI_LONG_DOUBLE, 26);
  check_examples<std::complex<float>>(FI_FLOAT_COMPLEX, 14);
  check_examples<std::complex<double>>(FI_DOUBLE_COMPLEX, 14);
  check_examples<std::complex<long double>>(FI_LONG_DOUBLE_COMPLEX, 14);
  CHECK(!is_valid_atomic(16, FI_SUM, AtomicForm::plain) &&
        !is_valid_atomic(FI_INT8, 19, AtomicForm::plain));
  CHECK(!is_valid_atomic(FI_INT8, FI_ATOMIC_READ, AtomicForm::plain) &&
        !is_valid_atomic(FI_INT8, FI_CSWAP, AtomicForm::fetching));
}

TEST(signs_count_and_integers_wrap) {
  CHECK_EQ(apply<int8_t>(FI_INT8, FI_MIN, 1, -1, 0), -1);
  CHECK_EQ(apply<uint8_t>(FI_UINT8, FI_MIN, 1, 255, 0), 1);
  CHECK_EQ(apply<int32_t>(FI_INT32, FI_SUM, INT32_MAX, 1, 0), INT32_MIN);
  CHECK_EQ(apply<uint16_t>(FI_UINT16, FI_PROD, 65535, 65535, 0), 1);
  CHECK(apply<std::complex<double>>(FI_DOUBLE_COMPLEX, FI_PROD, {0, 1}, {0, 1}, {}) == -1.0);
}

TEST(domains_in_different_threads_lose_no_update) {
  uint64_t narrow = 0;
  __uint128_t wide = 0;
  const __uint128_t one = 1;
  const auto add = [&] {
    for (int i = 0; i < 100000; ++i) {
      const auto* operand = reinterpret_cast<const std::byte*>(&one);
      apply_atomic(
          FI_UINT64, FI_SUM,
          {reinterpret_cast<std::byte*>(&narrow), operand, nullptr, nullptr, sizeof narrow});
      apply_atomic(FI_UINT128, FI_SUM,
                   {reinterpret_cast<std::byte*>(&wide), operand, nullptr, nullptr, sizeof wide});
    }
  };
  std::thread other(add);
  add();
  other.join();
  CHECK(narrow == 200000 && wide == 200000);
}

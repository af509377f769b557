// Chooses how to move a large message within a node, from how long real transfers take.
//
// No constant would do. Single copy costs a page walk, the pipeline costs traffic between two
// cores and needs both to be running, and those costs differ threefold between placements on one
// machine. Timing real transfers adds nothing to start-up and follows such changes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/clock.h"

namespace keel::proto {

enum class CopyMethod : uint8_t { pipelined, single, split };
constexpr size_t kCopyMethods = 3;

class CopyPlanner {
 public:
  // Considers the first `methods` methods: mostly the best, now and then a rival.
  CopyMethod choose(size_t size, size_t methods);
  void record(size_t size, CopyMethod method, Nanos elapsed);

  CopyMethod best(size_t size, size_t methods = kCopyMethods) const;
  // 0 if the method has not been tried at this size.
  double nanos_per_byte(size_t size, CopyMethod method) const {
    return class_of(size).cost[static_cast<size_t>(method)];
  }

 private:
  static constexpr uint32_t kShortestInterval = 32;
  struct SizeClass {
    std::array<float, kCopyMethods> cost{};
    uint32_t chosen = 0;
    uint32_t until_trial = kShortestInterval;
    uint32_t interval = kShortestInterval;
    uint32_t trials = 0;
    // The bytes pipelined since another method last took over.
    size_t pipelined_run = 0;
    CopyMethod incumbent = CopyMethod::pipelined;
  };

  const SizeClass& class_of(size_t size) const;
  SizeClass& class_of(size_t size);

  // One for each power of two from 16 KiB; the last takes all that are larger.
  std::array<SizeClass, 11> classes_;
};

}  // namespace keel::proto

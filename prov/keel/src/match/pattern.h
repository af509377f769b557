// What a receive asks of a message.
//
// Receives that ignore the same tag bits and agree on whether they name a source form a family.
// Within a family a match is an exact look-up. Applications use few families.
#pragma once

#include <bit>
#include <cstdint>

namespace keel::match {

struct MatchKey {
  uint64_t tag;
  const void* source;

  bool operator==(const MatchKey&) const = default;
};

struct Family {
  uint64_t ignore = 0;
  bool any_source = false;

  MatchKey key_for(uint64_t tag, const void* source) const {
    // The rotation moves the lowest bit that is not ignored to bit 0, so that KeyedQueues puts
    // consecutive tags in consecutive buckets.
    return {std::rotr(tag & ~ignore, std::countr_one(ignore)), any_source ? nullptr : source};
  }
  bool operator==(const Family&) const = default;
};

struct Pattern {
  uint64_t tag;
  uint64_t ignore;
  // Null for any.
  const void* source;

  Family family() const { return {ignore, source == nullptr}; }
  MatchKey key() const { return family().key_for(tag, source); }
  bool takes(uint64_t message_tag, const void* sender) const {
    return ((message_tag ^ tag) & ~ignore) == 0 && (source == nullptr || source == sender);
  }
};

}  // namespace keel::match

// Invariants of keel's own state. Input from a user or a peer is never asserted, but refused.
#pragma once

namespace keel {

// Set by --enable-debug, and always in the simulation.
#ifdef KEEL_DEBUG
constexpr bool kDebugBuild = true;
#else
constexpr bool kDebugBuild = false;
#endif

[[noreturn, gnu::cold]] void assertion_failed(const char* file, int line, const char* condition);

}  // namespace keel

// Every build compiles the condition, and only a debug build evaluates it.
#define KEEL_ASSERT(condition)                \
  (!keel::kDebugBuild || (condition) ? void() \
                                     : keel::assertion_failed(__FILE__, __LINE__, #condition))

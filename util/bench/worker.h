// The pair of processes that measures one libfabric provider.
//
// The first reads orders, "WORK SIZE STEPS", from its standard input and answers each with
// "result NUMBER"; a negative number means that the provider cannot do that work.
#pragma once

#include <string>

#include "client/endpoint.h"

namespace keel::bench {

// If it is set, a worker asks for FI_THREAD_SAFE.
constexpr const char* kThreadSafeVariable = "KEEL_BENCH_THREAD_SAFE";

// `second_command` starts the second worker; it is empty in the second worker itself.
void run_worker(const std::string& provider, const std::string& second_command);

// For work that the first worker does alone. Returns a negative number for other work.
double run_solo(const client::Options& options, const std::string& work, size_t size, size_t steps);

}  // namespace keel::bench

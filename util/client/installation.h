// Finding the provider that was installed with this program.
#pragma once

#include <string>

namespace keel::client {

std::string own_path();

// Empty if the provider is not there.
std::string own_provider_directory();

// Unless FI_PROVIDER_PATH is set, sets it to that directory. Call it before libfabric.
void offer_own_provider();

}  // namespace keel::client

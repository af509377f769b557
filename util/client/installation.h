// Finding the provider that was installed with this program.
#pragma once

#include <string>

namespace keel::client {

std::string own_path();

// Unless FI_PROVIDER_PATH is set, sets it to that provider's directory. Call it before libfabric.
void offer_own_provider();

}  // namespace keel::client

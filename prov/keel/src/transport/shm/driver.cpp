#include "transport/shm/driver.h"

#include "transport/shm/transport.h"

namespace keel::shm {
namespace {

class ShmDriver final : public Driver {
 public:
  const char* title() const override { return "shared memory"; }
  std::unique_ptr<keel::Transport> open(const TransportContext& context) override {
    return std::make_unique<Transport>(context);
  }
};

}  // namespace

std::unique_ptr<Driver> open_driver(const DriverContext& /*context*/) {
  return std::make_unique<ShmDriver>();
}

}  // namespace keel::shm

#include "ofi/nic.h"

#include <cstdio>
#include <cstring>

#include "ofi/object.h"

namespace keel::ofi {
namespace {

// The attributes' strings point into `facts`.
struct NicObject : fid_nic {
  explicit NicObject(Nic own_facts);

  static NicObject& of(const struct fid* handle) {
    return *static_cast<NicObject*>(reinterpret_cast<fid_nic*>(const_cast<struct fid*>(handle)));
  }
  int describe(char* text, size_t size) const;

  Nic facts;
  const std::string place = facts.pci ? facts.pci->text() : "none";
  fi_device_attr device{};
  fi_bus_attr bus{};
  fi_link_attr link{};
};

char* or_null(std::string& text) { return text.empty() ? nullptr : text.data(); }

fi_ops nic_operations = {
    .size = sizeof(fi_ops),
    .close =
        [](fid* handle) {
          delete &NicObject::of(handle);
          return 0;
        },
    .bind = [](fid*, fid*, uint64_t) { return -FI_ENOSYS; },
    .control =
        [](fid* handle, int command, void* copy) {
          if (command != FI_DUP) return -FI_ENOSYS;
          return guarded([&] {
            *static_cast<fid_nic**>(copy) = make_nic(NicObject::of(handle).facts);
            return 0;
          });
        },
    .ops_open = [](fid*, const char*, uint64_t, void**, void*) { return -FI_ENOSYS; },
    .tostr = [](const fid* handle, char* text,
                size_t size) { return NicObject::of(handle).describe(text, size); },
    .ops_set = [](fid*, const char*, uint64_t, void*, void*) { return -FI_ENOSYS; },
};

NicObject::NicObject(Nic own_facts) : fid_nic{}, facts(std::move(own_facts)) {
  fid = {FI_CLASS_NIC, nullptr, &nic_operations};
  device_attr = &device;
  bus_attr = &bus;
  link_attr = &link;
  device.name = or_null(facts.device);
  device.device_id = or_null(facts.device_id);
  device.vendor_id = or_null(facts.vendor_id);
  device.driver = or_null(facts.driver);
  device.firmware = or_null(facts.firmware);
  if (facts.pci) {
    bus.bus_type = FI_BUS_PCI;
    bus.attr.pci = {facts.pci->domain, facts.pci->bus, facts.pci->device, facts.pci->function};
  }
  link = {or_null(facts.gid), facts.mtu, static_cast<size_t>(facts.gigabits * 1e9),
          facts.is_active ? FI_LINK_UP : FI_LINK_DOWN, or_null(facts.link_layer)};
}

// fi_tostr calls this with its text for the fi_info so far, to which we must append.
int NicObject::describe(char* text, size_t size) const {
  const size_t used = strnlen(text, size);
  std::snprintf(text + used, size - used,
                "    nic:\n        name: %s\n        driver: %s\n        firmware: %s\n"
                "        pci: %s\n        address: %s\n        mtu: %zu\n        speed: %zu\n"
                "        state: %s\n        network_type: %s\n",
                facts.device.c_str(), facts.driver.c_str(), facts.firmware.c_str(), place.c_str(),
                facts.gid.c_str(), link.mtu, link.speed,
                facts.is_active ? "FI_LINK_UP" : "FI_LINK_DOWN", facts.link_layer.c_str());
  return 0;
}

}  // namespace

fid_nic* make_nic(const Nic& facts) { return new NicObject(facts); }

}  // namespace keel::ofi

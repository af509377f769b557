#include "ofi/provider.h"

#include <rdma/providers/fi_prov.h>
#include <unistd.h>

#include <cstdlib>

#include "base/log.h"
#include "base/settings_files.h"
#include "ofi/domain.h"
#include "ofi/fabric.h"

namespace keel::ofi {
namespace {

fi_provider provider = {
    .version = FI_VERSION(KEEL_VERSION_MAJOR, KEEL_VERSION_MINOR),
    .fi_version = 0,
    .context = {},
    .name = kName,
    .getinfo = get_info,
    .fabric = [](fi_fabric_attr* /*attributes*/, fid_fabric** fabric,
                 void* context) { return open_object<Fabric>(fabric, context); },
    // Runs at exit, after static destructors. So keel has no static object with a destructor.
    .cleanup = Domain::at_exit,
};

const char* look_up(const SettingSpec& spec) {
  // A variable of libfabric's own is read directly, since libfabric would ignore a size's suffix.
  if (spec.parameter == nullptr) return std::getenv(spec.variable);
  char* text = nullptr;
  return fi_param_get_str(&provider, spec.parameter, &text) == 0 ? text : nullptr;
}

}  // namespace

int current_failure() noexcept {
  const Error error = current_error();
  log::warn(error.what());
  log::tell_if_set(error.what());
  return -error.code();
}

void refuse(int code, const char* complaint) { throw Error(code, complaint); }

Settings current_settings() {
  for (const std::string& complaint : unknown_settings(environ)) log::tell_user(complaint);
  try {
    const SettingsFiles& files = SettingsFiles::usual();
    for (const std::string& complaint : files.complaints()) log::tell_user(complaint);
    return files.load(look_up);
  } catch (const Error& error) {
    log::tell_user(error.text());
    throw;
  }
}

}  // namespace keel::ofi

extern "C" __attribute__((visibility("default"))) fi_provider* fi_prov_ini() {
  using keel::ofi::provider;
  // A provider that claims an older version than the application asks for is skipped.
  provider.fi_version = fi_version();
  keel::log::attach(&provider);
  // All are strings, because libfabric's own parsers take "64k" for 64.
  for (const keel::SettingSpec& spec : keel::setting_specs())
    if (spec.parameter != nullptr)
      fi_param_define(&provider, spec.parameter, FI_PARAM_STRING, "%s. Accepts %s (default: %s)",
                      spec.purpose, spec.accepted, spec.fallback);
  return &provider;
}

/* A shared library that uses keel, for loading with dlopen. Returns 0 if the cache works. */
#define _GNU_SOURCE
#include <rdma/fi_ext_keel.h>
#include <stdio.h>
#include <string.h>

int try_cache(void) {
  struct fi_info* hints = fi_allocinfo();
  struct fi_info* info = NULL;
  struct fid_fabric* fabric = NULL;
  struct fid_domain* domain = NULL;
  struct fi_keel_ops_domain* keel = NULL;
  struct fi_keel_cache_trial trial = {.size = sizeof trial, .entries = 4};
  hints->fabric_attr->prov_name = strdup("keel");
  if (fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) ||
      fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL) ||
      fi_open_ops(&domain->fid, FI_KEEL_DOMAIN_OPS_1, 0, (void**)&keel, NULL) ||
      keel->try_cache(domain, &trial))
    return 2;
  puts(trial.status);
  return !trial.works;
}

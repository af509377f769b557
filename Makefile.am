ACLOCAL_AMFLAGS = -I m4

DEFS = $(KEEL_DEFINES) -DKEEL_VERSION='"$(VERSION)"' -DKEEL_SYSCONF_DIR='"$(sysconfdir)"'
AM_CPPFLAGS = -I$(srcdir)/include -I$(srcdir)/prov/keel/src -I$(srcdir)/util -I$(srcdir) \
	$(FABRIC_CFLAGS) $(IBVERBS_CFLAGS) $(RDMACM_CFLAGS) $(SODIUM_CFLAGS) $(CMOCKA_CFLAGS)
AM_CXXFLAGS = $(KEEL_CXXFLAGS)

noinst_LTLIBRARIES =
check_PROGRAMS =
TESTS =
CLEANFILES =
EXTRA_DIST = LICENSE NEWS README.md autogen.sh docs

rdmaincludedir = $(includedir)/rdma
rdmainclude_HEADERS = include/rdma/fi_ext_keel.h

dist_man_MANS = man/fi_keel.7 man/keel-bench.1 man/keel-check.1 man/keel-info.1 man/keel-run.1 \
	man/keel-stale-check.1

# A unity build compiles a target's files as one unit, which takes a fraction of the time.
write_unit = printf '\#include "%s"\n' $(filter %.cpp,$(1)) >$@

# The test programs are always built so, from their EXTRA sources.
test_units = keel_fabtests_unit.cpp keel_simulation_unit.cpp keel_unit_tests_unit.cpp
$(test_units): %_unit.cpp: Makefile
	@$(call write_unit,$($*_also) $(EXTRA_$*_SOURCES))
CLEANFILES += $(test_units)

# `make quickly TARGETS=...` does the same for the rest. That would hide a missing include and change
# what is inlined, so the main build does not use it.
unity_libraries = libkeel_core_la libkeel_fi_la libkeel_client_la libkeel_job_la libkeel_test_la
unity_programs = keel_bench keel_info keel_run keel_stale_check
quickly:
	$(MAKE) $(AM_MAKEFLAGS) $(TARGETS) $(foreach each,$(unity_libraries),$(each)_OBJECTS=unity/$(each).lo) \
	  $(foreach each,$(unity_programs),$(each)_OBJECTS=unity/$(each).o)
$(patsubst %,unity/%.cpp,$(unity_libraries) $(unity_programs)): unity/%.cpp: Makefile
	@$(MKDIR_P) unity/$(DEPDIR)
	@$(call write_unit,$($*_SOURCES))
-include $(wildcard unity/$(DEPDIR)/*o)
clean-local:
	rm -rf packages unity

include prov/keel/Makefile.include
include util/Makefile.include
include util/packages/Makefile.include
if HAVE_CMOCKA
include prov/keel/test/Makefile.include
include fabtests/Makefile.include
else
check-local:
	@echo "make check needs cmocka: install libcmocka-dev or libcmocka-devel, then configure again" >&2
	@false
endif

ACLOCAL_AMFLAGS = -I m4

DEFS = $(KEEL_DEFINES) -DKEEL_VERSION='"$(VERSION)"'
AM_CPPFLAGS = -I$(srcdir)/include -I$(srcdir)/prov/keel/src -I$(srcdir)/util -I$(srcdir) \
	$(FABRIC_CFLAGS) $(IBVERBS_CFLAGS) $(RDMACM_CFLAGS) $(SODIUM_CFLAGS) $(CMOCKA_CFLAGS)
AM_CXXFLAGS = $(KEEL_CXXFLAGS) $(PRELUDE)

noinst_LTLIBRARIES =
check_PROGRAMS =
TESTS =
CLEANFILES =
EXTRA_DIST = LICENSE README.md autogen.sh docs

rdmaincludedir = $(includedir)/rdma
rdmainclude_HEADERS = include/rdma/fi_ext_keel.h

dist_man_MANS = man/fi_keel.7 man/keel-bench.1 man/keel-check.1 man/keel-info.1 man/keel-run.1 \
	man/keel-stale-check.1

# `make quickly TARGETS=...` parses the standard and Boost headers once, which halves the time of an
# unoptimised build. It would hide a missing include, so the main build does not use it.
quickly: prelude.h.gch
	$(MAKE) $(AM_MAKEFLAGS) PRELUDE='-fPIC -include prelude.h' $(TARGETS)
prelude.h.gch:
	cd $(srcdir) && grep -rhE '^#include <([a-z_]+|boost/.*)>' prov util fabtests | sort -u >$(abs_builddir)/prelude.h
	$(CXXCOMPILE) -fPIC -x c++-header prelude.h -o $@
CLEANFILES += prelude.h prelude.h.gch

include prov/keel/Makefile.include
include util/Makefile.include
if HAVE_CMOCKA
include prov/keel/test/Makefile.include
include fabtests/Makefile.include
else
check-local:
	@echo "make check needs cmocka: install libcmocka-dev or libcmocka-devel, then configure again" >&2
	@false
endif

ACLOCAL_AMFLAGS = -I m4

DEFS = $(KEEL_DEFINES) -DKEEL_VERSION='"$(VERSION)"'
AM_CPPFLAGS = -I$(srcdir)/include -I$(srcdir)/prov/keel/src -I$(srcdir)/util -I$(srcdir) \
	$(FABRIC_CFLAGS) $(IBVERBS_CFLAGS) $(RDMACM_CFLAGS) $(CMOCKA_CFLAGS)
AM_CXXFLAGS = $(KEEL_CXXFLAGS)

noinst_LTLIBRARIES =
check_PROGRAMS =
EXTRA_DIST = LICENSE autogen.sh

rdmaincludedir = $(includedir)/rdma
rdmainclude_HEADERS = include/rdma/fi_ext_keel.h

include prov/keel/Makefile.include
include util/Makefile.include
include fabtests/Makefile.include

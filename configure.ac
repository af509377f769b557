m4_define([keel_major], [0])
m4_define([keel_minor], [3])
AC_PREREQ([2.69])
AC_INIT([keel], [keel_major.keel_minor.0])
AC_CONFIG_AUX_DIR([.build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_SRCDIR([include/rdma/fi_ext_keel.h])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

: "${CXXFLAGS=-O2 -g}"
AC_PROG_CXX
AC_PROG_CC
AM_PROG_AR
LT_INIT([disable-static pic-only])
AC_LANG([C++])
PKG_PROG_PKG_CONFIG

AC_ARG_WITH([verbs],
  [AS_HELP_STRING([--without-verbs], [build for shared memory and TCP only])], [], [with_verbs=yes])
AC_ARG_WITH([provider-dir],
  [AS_HELP_STRING([--with-provider-dir=DIR],
    [where libkeel-fi.so goes @<:@LIBDIR/libfabric@:>@; "system" is the directory that the
     installed libfabric searches without FI_PROVIDER_PATH])],
  [], [with_provider_dir='${libdir}/libfabric'])
AC_ARG_ENABLE([werror],
  [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
AC_ARG_ENABLE([debug],
  [AS_HELP_STRING([--enable-debug], [assert invariants])])
AC_ARG_ENABLE([sanitizers],
  [AS_HELP_STRING([--enable-sanitizers=LIST], [build with -fsanitize=LIST, such as address,undefined])],
  [], [enable_sanitizers=no])

CXX="$CXX -std=gnu++20"
AC_MSG_CHECKING([for C++20])
AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[#include <bit>]], [[return std::bit_cast<int>(0.0f);]])],
  [AC_MSG_RESULT([yes])],
  [AC_MSG_RESULT([no])
   KEEL_MISSING([a C++20 compiler], [g++ 11 or later], [gcc-c++ 11 or later])])

PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.17], [],
  [KEEL_MISSING([libfabric 1.17 or later], [libfabric-dev], [libfabric-devel])])
AS_IF([test "$with_verbs" != no],
  [PKG_CHECK_MODULES([IBVERBS], [libibverbs >= 1.14], [],
     [KEEL_MISSING([libibverbs of rdma-core 35 or later], [libibverbs-dev], [rdma-core-devel], [, or give --without-verbs])])
   PKG_CHECK_MODULES([RDMACM], [librdmacm], [],
     [KEEL_MISSING([librdmacm], [librdmacm-dev], [rdma-core-devel], [, or give --without-verbs])])])
PKG_CHECK_MODULES([SODIUM], [libsodium], [],
  [KEEL_MISSING([libsodium], [libsodium-dev], [libsodium-devel])])
AC_CHECK_HEADER([boost/intrusive/list.hpp], [],
  [KEEL_MISSING([Boost's headers], [libboost-dev], [boost-devel])], [/**/])
AC_CHECK_HEADER([nlohmann/json_fwd.hpp], [],
  [KEEL_MISSING([nlohmann-json], [nlohmann-json3-dev], [json-devel])], [/**/])
AC_CHECK_HEADER([valgrind/memcheck.h], [],
  [KEEL_MISSING([Valgrind's headers], [valgrind], [valgrind-devel])], [/**/])
KEEL_REPORT_MISSING

PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes],
  [have_cmocka=no
   AC_MSG_WARN([make check needs libcmocka-dev (Debian, Ubuntu) or libcmocka-devel])])

AS_IF([test "$with_provider_dir" = system],
  [with_provider_dir=`$PKG_CONFIG --variable=libdir libfabric`/libfabric])
AC_SUBST([providerdir], [$with_provider_dir])

KEEL_CXXFLAGS="-Wall -Wextra -pthread -fvisibility=hidden"
AS_IF([test "$enable_werror" = yes], [KEEL_CXXFLAGS="$KEEL_CXXFLAGS -Werror"])
AS_IF([test "$enable_debug" = yes], [KEEL_CXXFLAGS="$KEEL_CXXFLAGS -DKEEL_DEBUG"])
AS_IF([test "$enable_sanitizers" != no],
  [KEEL_CXXFLAGS="$KEEL_CXXFLAGS -fsanitize=$enable_sanitizers -fno-sanitize-recover=all"
   KEEL_CXXFLAGS="$KEEL_CXXFLAGS -fno-omit-frame-pointer -DKEEL_SANITIZED"])
dnl The pools tell AddressSanitizer of their cells only in a debug build.
AS_CASE([$enable_sanitizers], [*address*],
  [KEEL_CXXFLAGS="$KEEL_CXXFLAGS -DKEEL_DEBUG -DKEEL_ADDRESS_SANITIZED"])
KEEL_TRY_FLAG([-fno-plt], [KEEL_CXXFLAGS])
AC_SUBST([KEEL_CXXFLAGS])

AS_IF([test "$with_verbs" != no], [have_verbs=1], [have_verbs=0])
AC_SUBST([KEEL_DEFINES],
  ["-DKEEL_HAVE_VERBS=$have_verbs -DKEEL_VERSION_MAJOR=keel_major -DKEEL_VERSION_MINOR=keel_minor"])
AM_CONDITIONAL([HAVE_VERBS], [test "$with_verbs" != no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

AC_CONFIG_FILES([Makefile util/packages/keel.pc])
AC_OUTPUT

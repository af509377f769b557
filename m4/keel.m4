# KEEL_MISSING(WHAT, DEBIAN-PACKAGE, FEDORA-PACKAGE, [ALTERNATIVE])
# Notes a missing dependency, so that KEEL_REPORT_MISSING can name them all at once.
AC_DEFUN([KEEL_MISSING], [keel_missing="$keel_missing
  $1: install $2 (Debian, Ubuntu) or $3 (Fedora, RHEL, SUSE)$4"])

AC_DEFUN([KEEL_REPORT_MISSING],
  [AS_IF([test -n "$keel_missing"], [AC_MSG_ERROR([these are missing:$keel_missing])])])

# KEEL_TRY_FLAG(FLAG, VARIABLE)
# Appends FLAG to VARIABLE if the C++ compiler takes it.
AC_DEFUN([KEEL_TRY_FLAG], [
  AC_MSG_CHECKING([whether $CXX takes $1])
  keel_saved_flags=$CXXFLAGS
  CXXFLAGS="$CXXFLAGS -Werror $1"
  AC_COMPILE_IFELSE([AC_LANG_PROGRAM()], [AC_MSG_RESULT([yes]); $2="[$]$2 $1"], [AC_MSG_RESULT([no])])
  CXXFLAGS=$keel_saved_flags
])

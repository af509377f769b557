Name:           keel
Version:        0.3.0
Release:        1%{?dist}
Summary:        libfabric provider for shared memory, RDMA verbs and TCP
License:        BSD-2-Clause
Source0:        keel-%{version}.tar.gz
ExclusiveArch:  x86_64 aarch64

BuildRequires:  make pkgconfig boost-devel
BuildRequires:  pkgconfig(libfabric) >= 1.17
BuildRequires:  pkgconfig(libibverbs) >= 1.14
BuildRequires:  pkgconfig(librdmacm) pkgconfig(libsodium) pkgconfig(nlohmann_json) valgrind-devel
%if 0%{?rhel} == 8
BuildRequires:  gcc-toolset-12-gcc-c++
%else
BuildRequires:  gcc-c++ >= 11
%endif

# Only libfabric opens the provider, and keel.pc must not pull in libfabric's headers.
%global __provides_exclude ^libkeel-fi
%global __requires_exclude pkg-?config

%description
keel carries MPI, OpenSHMEM, GASNet and Mercury over shared memory within a
node, and over RDMA verbs or TCP between nodes. It takes the fastest path that
works with no tuning, and says why.

%prep
%setup -q

%build
%if 0%{?rhel} == 8
. /opt/rh/gcc-toolset-12/enable
%endif
%configure --with-provider-dir=%{_libdir}/libfabric
%make_build

%install
%make_install
# The provider needs no module where libfabric finds it by itself.
rm -r %{buildroot}%{_datadir}/keel/modulefiles

%files
%license LICENSE
%doc NEWS README.md docs
%{_bindir}/keel-*
%dir %{_libdir}/libfabric
%{_libdir}/libfabric/libkeel-fi.so
%{_libdir}/pkgconfig/keel.pc
%{_datadir}/keel
%{_includedir}/rdma/fi_ext_keel.h
%{_mandir}/man1/keel-*.1*
%{_mandir}/man7/fi_keel.7*

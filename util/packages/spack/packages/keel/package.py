# Spack supplies its names by a star import, which the checkers cannot follow.
# flake8: noqa: F403, F405
# mypy: disable-error-code="name-defined, misc, call-arg"
import os
from typing import List

from spack.package import *


class Keel(AutotoolsPackage):
    """A libfabric provider for shared memory, RDMA verbs and TCP."""

    # The tarball holds this file, which therefore cannot hold its checksum.
    url = f"file://{os.getcwd()}/keel-0.3.0.tar.gz"
    manual_download = True

    license("BSD-2-Clause")

    version("0.3.0")

    variant("verbs", default=True, description="Use RDMA devices")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("pkgconfig", type="build")
    # They are headers alone, but only a link dependency is put on the include path.
    depends_on("boost")
    depends_on("nlohmann-json")
    depends_on("valgrind~mpi~boost", type="build")
    depends_on("libfabric@1.17:")
    depends_on("libsodium")
    depends_on("rdma-core@35:", when="+verbs")

    requires("platform=linux")
    conflicts("%gcc@:10", msg="keel needs C++20")

    def configure_args(self) -> List[str]:
        return [] if self.spec.satisfies("+verbs") else ["--without-verbs"]

    def setup_run_environment(self, env: "EnvironmentModifications") -> None:
        env.append_path("FI_PROVIDER_PATH", self.prefix.lib.libfabric)

"""Exchanges NumPy arrays and reads a window. With --reuse, only sends one array 100 times."""

import ctypes
import os
import sys

import numpy as np

# The arrays exist before MPI, and with it libfabric and keel, is loaded.
steady = np.arange(1 << 15, dtype=np.float64)
arrays = [np.empty(count, dtype=np.float64) for count in (1, 1000, 1 << 14, 1 << 17)]

from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD
rank, size = world.Get_rank(), world.Get_size()
right, left = (rank + 1) % size, (rank - 1) % size
assert "LD_PRELOAD" not in os.environ


def reuse():
    for step in range(100):
        if rank == 0:
            steady[:] = step
            world.Send(steady, dest=1)
        elif rank == 1:
            world.Recv(steady, source=0)
            assert (steady == step).all()


def exchange(step):
    for old in arrays:
        sent = np.arange(old.size, dtype=np.float64) + 1000 * rank + step
        received = old if step == 0 else np.zeros_like(old)
        world.Sendrecv(sent, dest=right, recvbuf=received, source=left)
        assert (received == np.arange(old.size) + 1000 * left + step).all()
    # These two keep their pages, and so stay cached.
    steady[:] = 1000 * rank + step
    world.Sendrecv(steady, dest=right, recvbuf=arrays[-1], source=left)
    assert (arrays[-1][: steady.size] == 1000 * left + step).all()


def read_window(step):
    exposed = steady if step == 0 else np.zeros_like(steady)
    exposed[:] = np.arange(steady.size) + 1000 * rank + step
    window = MPI.Win.Create(exposed, exposed.itemsize, comm=world)
    fetched = np.zeros_like(steady)
    window.Fence()
    window.Get(fetched, right)
    window.Fence()
    assert (fetched == np.arange(steady.size) + 1000 * right + step).all()
    window.Free()


if "--reuse" in sys.argv:
    reuse()
else:
    # A fixed threshold makes malloc unmap each temporary array, so the next has new pages.
    ctypes.CDLL(None).mallopt(-3, 65536)
    for step in range(4):
        exchange(step)
        read_window(step)

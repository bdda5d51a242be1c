"""How the CPU's threads wait for one another."""

import os

SPINS = "10000"  # long enough to bridge the gaps between a step's matrix products


def spin_briefly() -> None:
    """Call before torch is imported. With OpenMP's long default spin, another busy process slows decoding sevenfold."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)

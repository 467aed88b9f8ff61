"""The tables of values that the non-linear formats index, as the `gguf` package holds them."""

from functools import cache

import numpy as np
from gguf import quants
from numpy.typing import NDArray


@cache
def levels(format_name: str) -> NDArray[np.int8]:
    """Return the 16 values of a 4-bit code in IQ4_NL, IQ4_XS or MXFP4."""
    kind = quants.MXFP4 if format_name == "MXFP4" else quants.IQ4_NL
    return np.array(kind.kvalues, np.int8)


@cache
def grid(format_name: str) -> NDArray[np.int8]:
    """Return the [entries, 4 or 8] codebook of an IQ1, IQ2 or IQ3 format."""
    kind = getattr(quants, format_name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.int8)

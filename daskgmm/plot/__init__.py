"""Pictures of fitted models. They need matplotlib: `pip install matplotlib`.

Each function draws on `ax`, or on a new figure, and returns the axes. Data of any size is read
in bounded memory, and a sample of it is the same each time.
"""

from daskgmm.plot._clusters import clusters
from daskgmm.plot._descriptions import explanation, profile
from daskgmm.plot._fits import convergence, selection
from daskgmm.plot._hierarchy import hierarchy
from daskgmm.plot._mixtures import density
from daskgmm.plot._transforms import boundary, scores, split

__all__ = [
    "boundary",
    "clusters",
    "convergence",
    "density",
    "explanation",
    "hierarchy",
    "profile",
    "scores",
    "selection",
    "split",
]

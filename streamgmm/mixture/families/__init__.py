"""The covariance families, by the names that users give them."""

from streamgmm.mixture.families.base import Gaussians, Prior
from streamgmm.mixture.families.diagonal import Diagonal, Spherical, Uncorrelated
from streamgmm.mixture.families.full import Full
from streamgmm.mixture.families.lowrank import LowRank
from streamgmm.mixture.families.tied import Tied

__all__ = [
    "FAMILIES",
    "Diagonal",
    "Full",
    "Gaussians",
    "LowRank",
    "Prior",
    "Spherical",
    "Tied",
    "Uncorrelated",
]

FAMILIES: dict[str, type[Gaussians]] = {
    "full": Full,
    "tied": Tied,
    "diag": Diagonal,
    "diagonal": Diagonal,
    "spherical": Spherical,
    "lowrank": LowRank,
}

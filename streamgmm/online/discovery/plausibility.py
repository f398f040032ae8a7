"""Whether some remembered rows can be a topic at all."""

import numpy as np

from streamgmm.online.block import Ints
from streamgmm.online.detectors.geometry import Geometry
from streamgmm.online.discovery.emerging import within_share
from streamgmm.online.discovery.memory import Memory
from streamgmm.online.discovery.settings import ARRIVAL
from streamgmm.online.settings import LEARNING


def could_be_topic(memory: Memory, geometry: Geometry, slots: Ints, is_split: bool) -> bool:
    """Rows that a cluster has taken for its own are no strays, however wide that cluster is.

    Near-copies of one text have no spread to be judged by.
    """
    if len(slots) < ARRIVAL.min_rows:
        return False
    if is_split and 2 * np.count_nonzero(memory.slots["p_value"][slots] > LEARNING.outlier_p_value) >= len(
        slots
    ):
        return True
    x = memory.x[slots]
    is_one_text = x.var(0) @ geometry.host_weights < ARRIVAL.near_copy * within_share(geometry)
    return is_one_text or geometry.is_topic(x)

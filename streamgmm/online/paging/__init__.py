"""Running the incident tests on scored rows, and deciding what follows when one has enough evidence.

The submodules import Numba, which is slow, so they are imported when the first rows are tested.
"""

from functools import cache
from types import ModuleType
from typing import cast

import numpy as np

from streamgmm.online.block import Block
from streamgmm.online.detectors.rates import WHOLE
from streamgmm.online.detectors.recent import Kept, Recent
from streamgmm.online.scoring import Incoming, Part
from streamgmm.online.state import State
from streamgmm.results import Alert


def label(batch: Incoming, part: Part, block: Block) -> None:
    """Note the rows' times and segments, and which of them are foreign."""
    _loop().mark_foreign(batch.model, block)
    times, names = batch.fields.times, batch.fields.segments
    block.meta["time"] = np.nan if times is None else times[part]
    if names is not None:
        names = names[part] if isinstance(part, slice) else [names[at] for at in part.tolist()]
        block.meta["segment"] = batch.model.detectors.segments.positions(names)


def observe(batch: Incoming, part: Part, block: Block, calibrated: bool = True) -> list[Alert]:
    """Test these labelled rows. Unless `calibrated`, they count only as bad or good.

    Those that an incident keeps from being learned are no longer `fresh` afterwards.
    """
    meta = block.meta
    meta["cluster_id"] = batch.result.cluster_id[part]
    has_kept = bool(batch.fields.kept)
    kept = Kept.of_rows(batch.fields.take(part).kept, len(meta)) if has_kept else np.empty(len(meta), object)
    rows = Recent(np.ascontiguousarray(block.x.numpy(force=True)), meta, block.ids, block.texts, kept)
    return cast(list[Alert], _loop().run(batch.model, rows, calibrated))


@cache
def _loop() -> ModuleType:
    """Even an import that is done already would take a tenth of the time for one row."""
    from streamgmm.online.paging import loop

    return loop


def check(state: State) -> list[Alert]:
    """Tell discovery, which runs ahead of the tests, what they have decided since the last check."""
    from streamgmm.online.paging import checks

    return checks.check(state)


def should_wait(state: State) -> bool:
    """Whether the latest rows may prove to be an outage. A mere hint of a shift postpones only one check."""
    from streamgmm.online.paging import shifts

    detectors = state.detectors
    detectors.postponed = not detectors.postponed and shifts.is_likely(state, WHOLE)
    return detectors.postponed or detectors.suspects_change

"""Plain online EM from nothing, even if the first batch holds fewer rows than there are clusters."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamgmm.mixture.density import Density
from streamgmm.mixture.fit import fit_mixture
from streamgmm.mixture.linalg import exact_arithmetic
from streamgmm.mixture.rows import Array, to_tensor, to_weights
from streamgmm.mixture.start import Start
from streamgmm.online.coldstart import LEAST_ROWS_FOR_A_CLUSTER, bootstrap_rows
from streamgmm.online.matching import matching_order
from streamgmm.online.model import Device, Model
from streamgmm.online.storage import Snapshot
from streamgmm.options import FitOptions, StreamOptions


def _enough_rows(options: FitOptions, stream: StreamOptions) -> int:
    """How many rows a fit needs for online EM to take over. A short half-life would forget more anyway."""
    least = 0 if options.n_components == "auto" else LEAST_ROWS_FOR_A_CLUSTER * options.n_components
    return int(max(min(bootstrap_rows(options), stream.half_life), least))


def _copied(x: Array, sample_weight: Array | None) -> tuple[NDArray[Any], NDArray[np.float64]]:
    weight = to_weights(sample_weight, len(x))
    rows = to_tensor(x, torch.device("cpu")).numpy().copy()
    return rows, np.ones(len(x)) if weight is None else weight.numpy().copy()


@dataclass(frozen=True, eq=False)
class WarmUp:
    """All rows so far. Online EM never repairs a bad seeding, so they are fitted afresh as they double."""

    x: NDArray[Any]
    weight: NDArray[np.float64]

    @classmethod
    def begin(
        cls,
        x: Array,
        weight: Array | None,
        options: FitOptions,
        stream: StreamOptions,
        device: Device,
        start: Start,
    ) -> tuple[Model, "WarmUp | None"]:
        """A model of the first batch, and its warm-up. Many rows need none, nor do given means."""
        warm_up = None
        if 0 < len(x) < _enough_rows(options, stream):
            x, weight = _copied(x, weight)
            warm_up = cls(x, weight) if start.means is None else None
            clusters = start.count if options.n_components == "auto" else options.n_components
            padding = (0, max((clusters or 0) - len(x), 0))  # rows that weigh nothing
            x, weight = np.pad(x, (padding, (0, 0))), np.pad(weight, padding)
        return Model.fit(x, options, stream, device=device, sample_weight=weight, start=start), warm_up

    def learn(self, model: Model, x: Array, weight: Array | None) -> tuple[Model, "WarmUp | None"]:
        """The model after one more batch, which may be a new one, and the warm-up if it goes on."""
        enough = _enough_rows(model.options, model.stream)
        head, weight = slice(max(4 * enough - len(self.x), 0)), to_weights(weight, len(x))
        model.learn(x, weight)
        rows, weights = _copied(x[head], None if weight is None else weight[head])
        held = WarmUp(np.concatenate([self.x, rows]), np.concatenate([self.weight, weights]))
        if len(held.x) < min(2 * model.summary.n_rows, enough):
            return model, held
        model = held._refit(model)
        if len(x) > head.stop:
            model.learn(x[head.stop :], None if weight is None else weight[head.stop :])
        return model, held if len(held.x) < enough else None

    @exact_arithmetic()
    def _refit(self, old: Model) -> Model:
        """A fresh fit, with each cluster in the place of the old one that has most of the same rows."""
        device = old.frame.centre.device
        fit = fit_mixture(self.x, old.options, device, sample_weight=self.weight)
        mixture, count = fit.run.mixture, len(fit.run.mixture)
        now = Density(mixture, fit.rows.frame).clusters(self.x)
        order = matching_order(Density(old.mixture, old.frame).clusters(self.x), now, count)
        start = Start(anchors=fit.rows.frame.leave(mixture.gaussians.means[order]))
        options = replace(old.options, n_components=count, n_init=1)
        model = Model.fit(self.x, options, old.stream, device=device, sample_weight=self.weight, start=start)
        model.options, model.version, model.rows_seen = old.options, old.version, old.rows_seen
        return model

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        return replace(
            snapshot, arrays=snapshot.arrays | {"warm_up.x": self.x, "warm_up.weight": self.weight}
        )

    @classmethod
    def found_in(cls, snapshot: Snapshot) -> "WarmUp | None":
        arrays = snapshot.arrays
        return cls(arrays["warm_up.x"], arrays["warm_up.weight"]) if "warm_up.x" in arrays else None

"""Choosing the number of clusters and the covariance family."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from streamgmm.errors import InputError
from streamgmm.estimator import StreamingGMM
from streamgmm.interop.arrays import as_rows
from streamgmm.mixture.comparison import Candidate, compare, plan
from streamgmm.mixture.rows import resolve_device
from streamgmm.options import CRITERIA


@dataclass(frozen=True)
class Selection:
    candidates: list[Candidate]  # `pandas.DataFrame(candidates)` makes a table of them
    best: Candidate
    estimator: StreamingGMM  # the best, fitted to all rows


def select_model(
    X: Any,
    n_components: int | Iterable[int] = range(2, 9),
    covariance_type: str | Iterable[str] = "auto",
    *,
    criterion: str = CRITERIA[0],
    **parameters: Any,
) -> Selection:
    """Fit every pair of a count and a family, as `streamgmm select` does. `parameters` go to `StreamingGMM`.

    The criterion is "bic", "aic" or "held-out": the fewest parameters whose likelihood on unseen rows is
    within two standard errors of the highest. BIC and AIC choose far too few clusters for embeddings.
    """
    if criterion not in CRITERIA:
        raise InputError(f"criterion must be one of {', '.join(CRITERIA)}, but is {criterion!r}")
    x, estimator = as_rows(X), StreamingGMM(**parameters)
    counts = n_components if isinstance(n_components, Iterable) else [n_components]
    families = [covariance_type] if isinstance(covariance_type, str) else covariance_type
    plans = plan(estimator._fit_options(x), counts, families)
    with estimator._threads():
        comparison = compare(x, plans, resolve_device(estimator.device), estimator._progress)
    best = comparison.winners[criterion]
    won = comparison.plans[best]
    estimator.set_params(
        n_components=won.n_components, covariance_type=best.covariance_type, random_state=won.seed
    )
    return Selection(comparison.candidates, best, estimator.fit(X if hasattr(X, "columns") else x))

"""The model as a scikit-learn estimator."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import validate_data

from streamgmm.errors import InputError
from streamgmm.interop.arrays import Embed, as_array, as_rows, result_like
from streamgmm.interop.columns import as_fields, column_of, listed, texts_of
from streamgmm.interop.commands import Commands
from streamgmm.interop.conversion import options_of, stand_in_rows, to_gaussian_mixture
from streamgmm.interop.scoring import Scoring
from streamgmm.interop.settings import Settings, parameters_of
from streamgmm.mixture.ranks import Ranks
from streamgmm.mixture.rows import Array, all_weights
from streamgmm.mixture.shard import Shard
from streamgmm.mixture.start import Start
from streamgmm.online import storage
from streamgmm.online.history import history_table
from streamgmm.online.model import Device, Model
from streamgmm.online.replicas import all_fields, all_labels, all_rows, digest, own_result
from streamgmm.online.startup.pairing import Pairing
from streamgmm.pipeline.stored_models import read_model, restore_to_go_on
from streamgmm.results import Result

if TYPE_CHECKING:
    import pyarrow as pa

    from streamgmm.interop.following import FollowingGMM


class StreamingGMM(Commands, Scoring, DensityMixin, BaseEstimator):  # type: ignore[misc]
    """A Gaussian mixture with lasting cluster IDs and calibrated anomaly scores, that can follow a stream.

    Rows `X` (n, D) may be an array, memory map, tensor, data frame, column of vectors or DataLoader.
    Tensors are answered with tensors on the same device, and everything else with arrays.

    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(600, 2)) + np.repeat([[0, 0], [9, 0], [0, 9]], 200, axis=0)
    >>> gmm = StreamingGMM().fit(X)
    >>> gmm.n_components_
    3
    >>> gmm.process([[0.1, 0.2], [40, 40]]).is_anomaly
    array([False,  True])

    It takes the parameters of `sklearn.mixture.GaussianMixture`, with these differences and additions.

    Parameters
    ----------
    n_components : "auto" chooses the count by the likelihood of held-out rows.
    covariance_type : also "lowrank", and "auto", which is "full" for narrow rows and else "lowrank".
    tol, reg_covar : `None` scales with the data.
    init_params : also "faiss".
    random_state : `None` is a fixed seed, so fits repeat. Global random state is never used.
    rank : the directions of a low-rank cluster.
    prior_strength : shrinkage of the covariances, in rows. 0 is plain maximum likelihood.
    normalize : scale each row to unit length, here and wherever the saved model is used.
    variational : variational Bayes, which switches off the components that the data does not need.
    half_life : a row counts half as much this many rows later.
    false_alarm_rate : the share of normal, unseen rows that are flagged.
    max_junk : the share of the rows that may be junk before an `anomaly_burst` fires.
    fixed_k, max_clusters, learn_share : hold or limit the count in `process`, or learn from fewer rows.
    device : "auto" is the GPU if there is one.
    dtype : "auto" is float32 for float32 and narrower rows, and else float64.
    n_jobs : CPU threads during each call. `None` leaves torch's setting alone.
    process_group : its ranks call `fit`, `partial_fit` and `process` together, and keep one model.
    """

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        embed: Embed | None = None,
        labels: Any = None,
        keep_ids_from: "StreamingGMM | None" = None,
        times: Any = None,
        segments: Any = None,
    ) -> Self:
        """Fit and calibrate on all rows, with batch EM. `embed(batch)` gives the rows of a loader's batch.

        Each distinct value among `labels` gets a cluster of that name. A row with `None`, NaN, "" or -1 has
        no label, and `y` is ignored. `keep_ids_from` makes this a refit of that model, with its IDs and
        names. `times` and `segments` are as in `process`.
        """
        earlier = None if keep_ids_from is None else keep_ids_from._model
        self._fit(X, embed, sample_weight, times, segments, labels=listed(labels), keep_ids_from=earlier)
        return self

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, embed: Embed | None = None
    ) -> Any:
        return self._predict(self._fit(X, embed, sample_weight))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn every row of one batch, with online EM. The first batch may be of any size."""
        with self._threads(), self._in_step() as ranks:
            shard = Shard.of(self._rows(X), ranks)
            x, weight = all_rows(shard), all_weights(shard, as_array(sample_weight))
            if not self.__sklearn_is_fitted__():
                options, stream = self._fit_options(x), self._stream_options()
                self._adopt(X, x, Model.learn_first(x, weight, options, stream, self.device, self._start()))
            else:
                self._streaming().learn(x, weight)
        return self

    def process(
        self,
        X: Any,
        *,
        ids: Sequence[Any] | None = None,
        texts: Sequence[str | None] | None = None,
        times: Any = None,
        segments: Any = None,
        fields: Any = None,
        learn: bool = True,
    ) -> Result:
        """Score each row, then learn the ordinary ones, as `streamgmm consume` does.

        Clusters are born and merge, alerts are raised, and bad rows are marked instead of refused. Alerts
        cite rows by `ids`. With no model yet, it starts from this batch and refits as more rows arrive.

        `times` date the alerts and the history, and each of the `segments` has tests of its own. Both have a
        value for each row, or one for all. `fields`, a data frame or a mapping of columns, go to the
        samples in alerts.
        """
        with self._threads(), self._in_step() as ranks:
            own, causes = self._rows_with_gaps(X)
            shard = Shard.of(own, ranks)
            x = all_rows(shard)
            about: dict[str, Any] = {
                "ids": all_labels(shard, column_of(ids, len(own), "ids")),
                "texts": all_labels(shard, texts_of(texts, len(own))),
                "fields": all_fields(shard, as_fields(len(own), times, segments, fields)),
            }
            if self.__sklearn_is_fitted__() or not learn:
                result = self._streaming().process(x, learn=learn, **about)
            else:
                options, stream = self._fit_options(x), self._stream_options()
                model, result = Model.bootstrap(x, options, stream, device=self.device, **about)
                self._adopt(X, x, model)
            return result_like(own, own_result(shard, result), causes)

    def migrate(
        self, old: Any, new: Any, *, old_ids: Any = None, new_ids: Any = None, texts: Any = None
    ) -> Self:
        """An estimator for another embedder, with this one's IDs, names and history. This one is unchanged.

        `old` and `new` are the same rows, embedded both ways. They are joined by their ids, or else by
        position. `texts` are those of the new rows. The result's `agreement_` tells how many held-out rows
        keep their ID.
        """
        model, old_x, new_x = self._streaming(), self._rows(old), as_rows(new)
        old_ids, new_ids = (
            column_of(old_ids, len(old_x), "old_ids"),
            column_of(new_ids, len(new_x), "new_ids"),
        )
        if (old_ids is None) != (new_ids is None) or (old_ids is None and len(old_x) != len(new_x)):
            raise InputError("give both old_ids and new_ids, or else equally many rows in the same order")
        pairing = Pairing.by_id(old_x, old_ids or range(len(old_x)), new_x, new_ids or range(len(new_x)))
        with self._threads():
            model, agreement = model.migrate(old_x, new_x, pairing, new_ids, texts_of(texts, len(new_x)))
        migrated: Self = self.__sklearn_clone__().set_params(means_init=None, precisions_init=None)
        migrated._adopt(new, new_x, model)
        migrated.agreement_ = agreement
        return migrated

    def history(self, path: str | os.PathLike[str] | None = None) -> "pa.Table":
        """The rows and anomalies of each cluster over time. A `path` in .csv or .parquet gets them too."""
        return history_table(self._model, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file that the commands use. It holds all that is needed to go on exactly."""
        storage.write(path, self._snapshot())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = "auto") -> Self:
        """From a model file, the state folder of `streamgmm consume`, or the newest of its snapshots."""
        estimator = cls(device=device)
        estimator._restore(read_model(path))
        estimator.set_params(**parameters_of(estimator.model_))
        return estimator

    @classmethod
    def follow(
        cls,
        snapshots: str | os.PathLike[str],
        device: Device = "auto",
        *,
        false_alarm_rate: float | None = None,
        wait: bool = False,
    ) -> "FollowingGMM":
        """Answers with the newest model that a learner has published in this folder or at this URL.

        With no snapshot yet, it raises an error unless told to `wait`.
        """
        from streamgmm.interop.following import FollowingGMM  # fsspec is slow to import

        def estimator_of(model: Model) -> "StreamingGMM":
            estimator = cls(device=device, **parameters_of(model))
            estimator.model_, estimator.n_features_in_ = model, model.n_features
            return estimator

        changes = {} if false_alarm_rate is None else {"false_alarm_rate": false_alarm_rate}
        return FollowingGMM(os.fspath(snapshots), device, changes, wait, estimator_of)

    @classmethod
    def from_sklearn(cls, mixture: Any, X: Any = None, **parameters: Any) -> Self:
        """With the very parameters of a fitted `GaussianMixture`, ready to score and to go on learning.

        Give the rows that it was fitted to. Without them, p-values assume that the data is exactly Gaussian.
        """
        options = options_of(mixture) | parameters
        start = {f"{name}_init": getattr(mixture, f"{name}_") for name in ("weights", "means", "precisions")}
        estimator: Self = cls(**options).set_params(**start, max_iter=0, n_init=1)
        if hasattr(X, "columns"):
            validate_data(mixture, X, reset=False, skip_check_array=True)
        estimator.fit(stand_in_rows(mixture) if X is None else X)
        estimator.set_params(**options, **dict.fromkeys(start))
        if hasattr(mixture, "feature_names_in_"):
            estimator.feature_names_in_ = mixture.feature_names_in_
        return estimator

    def to_sklearn(self) -> Any:
        """A fitted `GaussianMixture`, after a `Normalizer` if `normalize`. Labels are positions, not IDs."""
        return to_gaussian_mixture(self)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold what a model file does, so that they load in later releases and with no GPU."""
        state = dict(super().__getstate__(), process_group=None)
        if self.__sklearn_is_fitted__():
            state["model_"] = vars(self._snapshot())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        given = {name: value for name, value in state.items() if name != "_warm_up"}
        super().__setstate__(vars(Settings()) | given)  # an older pickle lacks the later parameters
        if saved := state.get("model_"):  # release 0.1.0 pickled the snapshot itself, with no version
            parts = saved if isinstance(saved, dict) else vars(saved) | {"format_version": 1}
            self._restore(storage.Snapshot(**parts))

    def __sklearn_clone__(self) -> Self:
        """A group cannot be copied, so clones share it."""
        bare = object.__new__(type(self))
        bare.__dict__ = dict(vars(self), process_group=None)
        twin: Self = BaseEstimator.__sklearn_clone__(bare)
        twin.process_group = self.process_group
        return twin

    def _snapshot(self) -> storage.Snapshot:
        names = getattr(self, "feature_names_in_", None)
        return self._streaming().snapshot({} if names is None else {"feature_names": names.tolist()})

    def _restore(self, snapshot: storage.Snapshot) -> None:
        self.model_ = restore_to_go_on(snapshot, self.device)
        self.n_features_in_ = self.model_.n_features
        if names := snapshot.extra.get("feature_names"):
            self.feature_names_in_ = np.array(names, object)

    @contextmanager
    def _in_step(self) -> Iterator[Ranks]:
        """Around a call that learns. If the ranks' models have come apart by its end, all take rank 0's."""
        ranks = self._ranks()
        with ranks.together():
            yield ranks
            if ranks.differ(lambda: digest(self.model_)):
                ranks.broadcast(None, lambda _: self._snapshot(), self._restore)

    def _fit(
        self,
        given: Any,
        embed: Embed | None,
        weight: Any,
        times: Any = None,
        segments: Any = None,
        **more: Any,
    ) -> Array:
        """Returns the rows, since a loader may give them only once. `more` goes to `Model.fit`."""
        with self._in_step() as ranks:
            x = as_rows(given, embed)
            more |= {"sample_weight": as_array(weight), "fields": as_fields(len(x), times, segments)}
            with self._threads():
                model = self._fitted(given, x, ranks, more)
            self._adopt(given, x, model)
        _warn_of_shortfalls(model)
        return x

    def _fitted(self, given: Any, x: Array, ranks: Ranks, more: dict[str, Any]) -> Model:
        options, start, old = self._fit_options(x), self._start(), None
        has_own_start = more.get("labels") is not None or more.get("keep_ids_from") is not None
        if (
            self.warm_start
            and self.__sklearn_is_fitted__()
            and self._same_count_and_family()
            and not has_own_start
        ):
            self._check_features(given, x, reset=False)
            options = replace(options, n_components=self.n_components_, n_init=1)
            start, old = self._present_start(), self.model_
        how: dict[str, Any] = {
            "device": self.device,
            "start": start,
            "progress": self._progress,
            "ranks": ranks,
        }
        model = Model.fit(x, options, self._stream_options(), warm_start_from=old, **how | more)
        model.options = replace(model.options, n_components=self.n_components)
        return model

    def _same_count_and_family(self) -> bool:
        """As were asked of the model. Its count may have changed since, by births."""
        asked = self.model_.options
        return (self.n_components, self.covariance_type) == (asked.n_components, asked.covariance_type)

    def _present_start(self) -> Start:
        precisions = None if self.covariance_type_ == "lowrank" else self.precisions_
        return Start(self.means_, self.weights_, precisions, lower_bound=self.lower_bound_)

    def _adopt(self, given: Any, x: Array, model: Model) -> None:
        self._check_features(given, x, reset=True)
        self.model_ = model


def _warn_of_shortfalls(model: Model) -> None:
    summary = model.summary
    if summary.n_distinct < model.n_clusters:
        message = f"too few distinct rows: {summary.n_distinct} for {model.n_clusters} clusters"
        warnings.warn(f"{message}, so some stay empty", ConvergenceWarning, stacklevel=4)
    elif summary.n_iter and not summary.converged:
        message = f"EM did not converge in {summary.n_iter} iterations"
        warnings.warn(f"{message}; raise max_iter or tol", ConvergenceWarning, stacklevel=4)

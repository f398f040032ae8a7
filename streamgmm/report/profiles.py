"""What a reader wants to know of each cluster and group of clusters: name, size, trend, origin, examples."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamgmm.keywords import Vocabulary
from streamgmm.online.block import Floats, Ints, Mask, Records
from streamgmm.report.examples import Example, has_text, typical_and_borderline
from streamgmm.report.sample import Sample, by_cluster
from streamgmm.report.survey import Survey
from streamgmm.report.timeline import Timeline
from streamgmm.report.trends import Comparison, Trend

_NAMES_FOR_A_GROUP = 2


@dataclass(frozen=True)
class Profile:
    id: int
    position: int
    theme: int
    name: str | None  # as given by an operator
    keywords: list[str]
    trend: Trend
    is_new: bool  # born in the period
    is_muted: bool
    born_at: int  # a row number, or 0 for a cluster of the first fit
    first_seen: float | None  # on the timeline, if it was born there
    split_from: int | None
    absorbed: list[int]
    typical: list[Example]
    borderline: list[Example]

    @property
    def words(self) -> list[str]:
        return [self.name] if self.name else self.keywords


@dataclass(frozen=True)
class Group:
    """A theme, or the clusters of one peak."""

    members: list[Profile]  # the largest first
    words: list[str]  # their given names, and then their keywords
    trend: Trend


@dataclass(frozen=True, eq=False)
class Profiler:
    survey: Survey
    timeline: Timeline | None
    comparison: Comparison
    theme: Ints  # of each cluster

    @cached_property
    def clusters(self) -> list[Profile]:
        """In the order of the survey's clusters."""
        model, public = self.survey.model, self.survey.clusters
        registry, names, muted = model.clusters.registry, model.cluster_names, set(model.muted_ids.tolist())
        entries = [registry.live[k] for k in registry.positions(public.ids)]
        absorbed = defaultdict(list)
        for gone in registry.retired:
            absorbed[gone.merged_into].append(gone.id)
        words, trends = self._keywords(np.arange(len(public))), self.comparison.trends()
        examples = _examples(self.survey)
        first_seen, is_new = self._births(np.array([entry.born_at for entry in entries]))
        return [
            Profile(
                entry.id,
                k,
                int(self.theme[k]),
                names.get(entry.id),
                words[k],
                trends[k],
                bool(is_new[k]),
                entry.id in muted,
                entry.born_at,
                None if math.isnan(first_seen[k]) else first_seen[k],
                entry.split_from,
                absorbed[entry.id],
                *examples[k],
            )
            for k, entry in enumerate(entries)
        ]

    def groups(self, members: list[Ints], sizes: Floats) -> list[Group]:
        """For these separate sets of clusters' positions. `sizes` tell which member is the largest."""
        group = np.full(len(self.clusters), len(members))
        for number, own in enumerate(members):
            group[own] = number
        groups = []
        for own, keywords, trend in zip(
            members, self._keywords(group), self.comparison.trends(group), strict=False
        ):
            clusters = [self.clusters[k] for k in own[np.argsort(-sizes[own], kind="stable")]]
            names = list(dict.fromkeys(c.name for c in clusters if c.name))[:_NAMES_FOR_A_GROUP]
            words = names + [word for word in keywords if word not in " ".join(names).lower()]
            if len(clusters) == 1:
                words, trend = clusters[0].words, clusters[0].trend
            groups.append(Group(clusters, words, trend))
        return groups

    def _births(self, born_at: Ints) -> tuple[Floats, Mask]:
        """Where each cluster that was born on the timeline had its first row, and which ones are new."""
        survey, timeline, period = self.survey, self.timeline, self.comparison.period
        never = np.full(len(born_at), np.nan)
        if survey.basis == "input":
            return never, np.zeros(len(born_at), np.bool_)
        if timeline is None or period is None:
            return never, born_at > max(survey.model.rows_seen - survey.rows, 0)
        has_rows = timeline.clusters.ordinary > 0
        was_seen = (born_at > (survey.history.first_row or 0)) & has_rows.any(1)
        first_seen = np.where(was_seen, timeline.starts[has_rows.argmax(1)], np.nan)
        return first_seen, first_seen >= period.start

    @cached_property
    def _texts(self) -> tuple[Vocabulary, Ints]:
        """With their clusters. The model's own count too, or a small input would leave some nameless."""
        facts = self.survey.remembered.sample.facts
        if self.survey.basis == "input":
            facts = np.concatenate([facts, self.survey.sample.facts], dtype=facts.dtype)
        facts = facts[has_text(facts) & ~facts["flagged"]]
        return Vocabulary(facts["text"].tolist()), facts["cluster"]

    def _keywords(self, group: Ints) -> list[list[str]]:
        vocabulary, cluster = self._texts
        return vocabulary.keywords(group[cluster], int(group.max()) + 1)


def _examples(survey: Survey) -> list[tuple[list[Example], list[Example]]]:
    """For each cluster. The model's own rows stand in where the survey has none, or none with text."""
    given, known = _ordinary(survey, survey.sample), _ordinary(survey, survey.remembered.sample)
    return [
        typical_and_borderline(*max(own, key=lambda rows: (has_text(rows[0]).any(), len(rows[0]) > 0)))
        for own in zip(given, known, strict=True)
    ]


def _ordinary(survey: Survey, rows: Sample) -> list[tuple[Records, Floats]]:
    """For each cluster, the facts of its ordinary rows and their squared distances from its mean."""
    is_ordinary = ~rows.facts["flagged"]
    facts, squares = rows.facts[is_ordinary], survey.clusters.squared_distances(rows)[is_ordinary]
    return [(facts[own], squares[own]) for own in by_cluster(facts, len(survey.clusters))]

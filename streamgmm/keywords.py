"""The words that set each cluster's texts apart from the others'.

A learner asks for them at every alert, so this does without scikit-learn, which takes a second to import.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

# `\w` alone would cut words at the combining marks of Latin, Arabic and Indic scripts.
_LETTER = r"[\w\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff]"
_WORD = re.compile(rf"(?<!{_LETTER})[^\W\d_]{_LETTER}+(?:['\u2019]\w+)?")
_LONGEST_WORD = 24
_KEYWORDS = 4
_LEAST_MERIT = 0.15  # as a share of the best word's
_STOP_WORD_WEIGHT = 0.2  # not zero: "it", "who" and "may" can name a topic
_FUNCTION_WORDS = """
    about above across after again against all almost along already also although always am among an and
    another any anyone anything are around as at back be became because become been before behind being below
    between beyond both but by can cannot could did do does doing done down during each either else enough
    etc even ever every everyone everything few find first for from further get give go had has have having
    he hello her here hers herself hey hi him himself his how however if in into is it its itself just keep
    last least less made many may me might mine more most much must my myself neither never next no none nor
    not nothing now of off often on once one only onto or other others our ours out over own per please put
    rather same see seem seems several she should show since so some someone something still such take than
    thanks that the their them themselves then there these they this those though three through to together
    too toward towards two under until up upon us very via was we well were what when where whether which
    while who whom whose why will with within without would yet you your yours yourself
"""
_STOP_WORDS = frozenset(_FUNCTION_WORDS.split())


class Vocabulary:
    """Which words each of some texts has. It gives keywords for any grouping of those texts."""

    def __init__(self, texts: Sequence[str]) -> None:
        by_text = [set(_WORD.findall(text.lower())) for text in texts]
        uses = list(chain.from_iterable(by_text))
        self._words = sorted(word for word, count in Counter(uses).items() if count > 1)
        self._weights = np.array([_weight(word) for word in self._words], np.float64)
        numbers = {word: number for number, word in enumerate(self._words)}
        word = np.fromiter(map(numbers.get, uses, repeat(-1)), np.int64, len(uses))
        text = np.repeat(np.arange(len(texts)), np.fromiter(map(len, by_text), np.int64))
        self._text, self._word = text[word >= 0], word[word >= 0]  # one entry for each use of a word

    def keywords(self, cluster: NDArray[np.int64], clusters: int) -> list[list[str]]:
        """For each cluster, the words that many of its texts have and few others do, best first."""
        pairs, counts = np.unique(cluster[self._text] * len(self._words) + self._word, return_counts=True)
        owner, word = np.divmod(pairs[counts > 1], len(self._words))
        share = counts[counts > 1] / np.bincount(cluster)[owner]
        share_of_all = np.bincount(self._word)[word] / len(cluster)
        merit = self._weights[word] * share * np.log1p(share / share_of_all)
        order, found = np.lexsort((-merit, owner)), []
        for own in np.split(order, np.searchsorted(owner, np.arange(1, clusters))):
            best = own[:_KEYWORDS]
            clear = best[merit[best] > _LEAST_MERIT * merit[best].max(initial=0)]
            found.append([self._words[number] for number in word[clear]])
        return found


def keywords(texts: Sequence[str], cluster: NDArray[np.int64], clusters: int) -> list[list[str]]:
    return Vocabulary(texts).keywords(cluster, clusters)


def _weight(word: str) -> float:
    is_stop_word = word in _STOP_WORDS or "'" in word or "\u2019" in word
    return 0 if len(word) > _LONGEST_WORD else _STOP_WORD_WEIGHT if is_stop_word else 1

"""The search behind `shmvec tune`: hill climbing from a guess, by short comparisons with the fastest so far.

It starts no process and reads no clock; a `Track` does both.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shmvec.bench.measure import Spread

#: A setting that reaches this share of the fastest one's speed wins if it is simpler.
CLOSE = 0.97
MOST_IN_A_RACE = 6

_HEAT_ROUNDS, _FINAL_ROUNDS, _MOST_ROUNDS = 5, 9, 21
_FINALISTS = 4
_SPLITS = (1, 2, 4, 8)  # Into how many batches the envs fall.
# Steps along envs, workers and splits. The last two cross ridges: smaller batches let more workers pay off,
# or let the policy have a core of its own.
_MOVES = (0, 1, 0), (0, 0, 1), (0, -1, 0), (0, 0, -1), (1, 0, 0), (-1, 0, 0), (0, 1, 1), (0, -1, 1)


class Setting(NamedTuple):
    num_envs: int
    num_workers: int
    batch_size: int  #: How many envs the policy acts for at once.
    #: These two are for collectors. With several groups, a batch is one of them and not the first ready.
    groups: int = 1
    in_workers: bool = False

    @property
    def lockstep(self) -> bool:
        return self.batch_size == self.num_envs and not self.in_workers

    @property
    def complexity(self) -> tuple[int, ...]:
        schedule = not self.lockstep, self.in_workers, self.groups == 1  # Groups keep runs reproducible.
        return *schedule, self.num_workers, self.num_envs, -self.batch_size


class Grid:
    """The settings worth trying. Each axis doubles from one value to the next."""

    def __init__(
        self,
        env_counts: Sequence[int],
        cores: int,
        first_ready: bool = True,
        groups: bool = False,
        in_workers: bool = False,
    ) -> None:
        self._cores, self._groups, self._in_workers = cores, groups, in_workers
        self._places: dict[tuple[int, int, int], Setting] = {}
        workers = [0, *halvings(cores << max(env_counts).bit_length())]
        for e, count in enumerate(sorted(env_counts)):
            for w, wanted in enumerate(workers):
                # In the caller's process nothing overlaps, so smaller batches gain nothing.
                for s, split in enumerate(_SPLITS if first_ready and wanted else _SPLITS[:1]):
                    self._places[e, w, s] = Setting(count, min(wanted, count), -(-count // split))
        self.settings = [
            each for plain in dict.fromkeys(self._places.values()) for each in self._variants(plain)
        ]

    def neighbours(self, setting: Setting) -> list[Setting]:
        plain = setting._replace(groups=1, in_workers=False)
        e, w, s = next(place for place, there in self._places.items() if there == plain)
        places = [(e + de, w + dw, s + ds) for de, dw, ds in _MOVES]
        # One worker is often slower than both none and several, so the climb must be able to leap over it.
        if setting.num_workers <= self._cores:
            places.insert(0, (e, 0, 0))
        near = [plain, *(self._places[place] for place in places if place in self._places)]
        return [each for there in near for each in self._variants(there) if each != setting]

    def _variants(self, plain: Setting) -> list[Setting]:
        """The ways to act on batches of that size."""
        if plain.lockstep:
            return [plain, *[plain._replace(in_workers=True)] * (self._in_workers and plain.num_workers > 0)]
        return [*[plain._replace(groups=-(-plain.num_envs // plain.batch_size))] * self._groups, plain]


def halvings(most: int, least: int = 1) -> list[int]:
    """`most`, half of it and so on down to `least`, in ascending order."""
    return [most >> shift for shift in reversed(range(most.bit_length())) if most >> shift >= least] or [most]


class Track(Protocol):
    def race(self, settings: Sequence[Setting], rounds: int) -> dict[Setting, list[float]]:
        """Steps per second in each round. The first setting is always in the result; others may fail."""

    def spare_seconds(self, *races: tuple[Sequence[Setting], int]) -> float:
        """About how much of the budget would be left after these races, each with its rounds."""

    def allows(self, setting: Setting) -> bool:
        """Whether it fits into memory, and steps fast enough to be measured."""


@dataclass(frozen=True)
class Verdict:
    best: Setting
    best_lockstep: Setting
    #: Steps per second of each setting tried. Those outside the final are scaled to it by way of the heats.
    speeds: dict[Setting, float]
    final: dict[Setting, Spread]


def search(grid: Grid, guess: Setting, track: Track) -> Verdict:
    """`guess` steps in lockstep."""
    scores, tried = {guess: 1.0}, {guess}
    while True:
        heat = [_fastest(scores)]
        for setting in _untried(grid, scores, tried):
            final = [*_finalists(scores), *heat[1:], setting][:_FINALISTS]
            races = ([*heat, setting], _HEAT_ROUNDS), (final, _FINAL_ROUNDS)
            if len(heat) < MOST_IN_A_RACE and track.allows(setting) and track.spare_seconds(*races) > 0:
                heat.append(setting)
        if len(heat) == 1:
            break
        tried.update(heat)
        scores |= scaled(track.race(heat, _HEAT_ROUNDS), heat[0], scores[heat[0]])

    finalists = _finalists(scores)
    rounds = next((n for n in range(_MOST_ROUNDS, 3, -1) if track.spare_seconds((finalists, n)) > 0), 3)
    rates = track.race(finalists, rounds)
    leader = finalists[0]
    speed = statistics.median(rates[leader])
    placed = scaled(rates, leader, speed)
    speeds = {setting: speed * score / scores[leader] for setting, score in scores.items()} | placed
    return Verdict(
        best=_choice(placed),
        best_lockstep=_choice(_in_lockstep(placed) or _in_lockstep(speeds)),
        speeds=dict(sorted(speeds.items(), key=lambda item: -item[1])),
        final={setting: Spread.of(each) for setting, each in rates.items()},
    )


def _untried(grid: Grid, scores: Mapping[Setting, float], tried: set[Setting]) -> Iterator[Setting]:
    """Around the fastest, then around the fastest in lockstep, then towards the simplest that is as good."""
    simplest = _choice(scores)
    found = [
        *grid.neighbours(_fastest(scores)),
        *(near for near in grid.neighbours(_fastest(_in_lockstep(scores))) if near.lockstep),
        *(near for near in grid.neighbours(simplest) if near.complexity < simplest.complexity),
    ]
    return (setting for setting in dict.fromkeys(found) if setting not in tried)


def _finalists(scores: Mapping[Setting, float]) -> list[Setting]:
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    leaders: Iterable[Setting] = ranked[0], _choice(_in_lockstep(scores)), _choice(scores), *ranked
    return list(dict.fromkeys(leaders))[:_FINALISTS]


def scaled(rates: Mapping[Setting, list[float]], anchor: Setting, score: float) -> dict[Setting, float]:
    """Each setting's score, given the anchor's. Only ratios within a round count, since speeds drift."""
    return {
        setting: score * statistics.median(a / b for a, b in zip(each, rates[anchor], strict=True))
        for setting, each in rates.items()
    }


def _fastest(scores: Mapping[Setting, float]) -> Setting:
    return max(scores, key=scores.__getitem__)


def _choice(scores: Mapping[Setting, float]) -> Setting:
    enough = CLOSE * max(scores.values())
    return min((setting for setting in scores if scores[setting] >= enough), key=lambda s: s.complexity)


def _in_lockstep(scores: Mapping[Setting, float]) -> dict[Setting, float]:
    return {setting: score for setting, score in scores.items() if setting.lockstep}

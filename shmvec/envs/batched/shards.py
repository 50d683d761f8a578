"""What each kind of native vector env can do for some of its envs, and how it takes seeds.

`VectorEnv` promises only a step and a reset of all envs, with one seed. An env may ignore a reset mask
without a word, so more is asked only of the classes that are known to honour it.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from shmvec.buffers.records import ALL, Rows
from shmvec.buffers.tree import Array
from shmvec.envs.adapters import SeedIgnored
from shmvec.envs.block import DISABLED, NEXT_STEP, SAME_STEP, EnvSpec
from shmvec.errors import MismatchError, ShmvecError

#: The mode of a vector env that does not state its own.
_USUAL_MODE = SAME_STEP if gymnasium.__version__.startswith("0.") else NEXT_STEP


class Output(NamedTuple):
    """Observations and infos as a native env returned them. Its next call may overwrite them."""

    obs: Any
    infos: Any
    size: int  #: How many rows they have.
    asked: Rows = ALL  #: Those of the rows that were asked for.


#: The output, and rewards, terminated and truncated with an entry for each env that stepped.
Step = tuple[Output, Any, Any, Any]


class Shard:
    """The part of a batch that one native env holds. This class serves any `VectorEnv`."""

    def __init__(self, env: Any, first: int) -> None:
        """`first` is the index of its first env in the pool."""
        self.env, self.first = env, first
        self.count: int = env.num_envs
        core = env.unwrapped
        self.name = type(core).__name__
        self.is_bare = env is core
        metadata = dict(env.metadata)
        # The attribute comes first, since ale-py's envs share one metadata dict.
        mode = getattr(core, "autoreset_mode", metadata.pop("autoreset_mode", _USUAL_MODE))
        self.mode: str = getattr(mode, "value", mode)
        render_mode = getattr(env, "render_mode", None)
        self.spec = EnvSpec(env.single_observation_space, env.single_action_space, metadata, render_mode)

    @property
    def takes_masks(self) -> bool:
        return self.mode == DISABLED

    @property
    def can_autoreset(self) -> bool:
        """Whether `autoreset` works. A wrapper would not expect that call."""
        return self.mode == DISABLED or (self.mode == NEXT_STEP and self.takes_masks and self.is_bare)

    def follow(self, build_first: Callable[[], Any], in_place: bool) -> None:
        """Make a shard that is not the first behave as its part of one whole batch, or say that it cannot.

        `build_first` builds what `make` does for env 0. `in_place` is false if other envs precede the batch.
        """
        warnings.warn(
            f"this batch of {self.name} is split into shards, each of which gets the seed of its first env. "
            "If its envs share a generator, or a wrapper's statistics, the results differ from those of one "
            "batch and depend on num_workers. Leave num_workers out to keep the batch whole.",
            stacklevel=1,
        )

    def step(self, rows: Sequence[int], actions: Any) -> Step:
        if len(rows) < self.count:
            raise ShmvecError(
                f"{self.name} steps all its envs together, but only {len(rows)} of {self.count} were to "
                "step. Leave out env_ids, batch_size and groups, or choose all the envs of a worker."
            )
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        return Output(obs, infos, self.count), rewards, terminated, truncated

    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Any = None) -> Output:
        asked: Rows = ALL
        if len(rows) < self.count:
            self._require_masks(rows)
            asked = np.array(rows)
            options = {**(options or {}), "reset_mask": np.isin(np.arange(self.count), asked)}
        seed = None if all(each is None for each in seeds) else self._seed(rows, seeds)
        obs, infos = self.env.reset(seed=seed, options=options)
        return Output(obs, infos, self.count, asked)

    def autoreset(self, rows: Array, actions: Any, last: Step) -> Output:
        """Do now the reset that follows the end of these envs' episodes, in the step `last`."""
        return self.reset(rows.tolist(), ())

    def reseed(self, seeds: Sequence[int]) -> Output:
        """Reset all envs, with as many of these unrelated seeds as it can take."""
        return self.reset(range(self.count), range(seeds[0], seeds[0] + self.count))

    def render(self, row: int) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[row]

    def single(self, row: int) -> Any:
        """One env as an object of its own, if it is that."""
        return None

    def _require_masks(self, rows: Sequence[int]) -> None:
        if not self.takes_masks:
            raise ShmvecError(
                f"{self.name} is not known to reset only some of its envs, but {len(rows)} of {self.count} "
                "were to be reset. Reset all the envs of a worker together."
            )

    def _seed(self, rows: Sequence[int], seeds: Sequence[int | None]) -> Any:
        """The argument `seed` of its reset. By Gymnasium's rule, an integer s stands for s + row."""
        start = None if seeds[0] is None else seeds[0] - rows[0]
        if start is None or start < 0 or list(seeds) != [start + row for row in rows]:
            raise ShmvecError(
                f"{self.name} takes one seed for all its envs, so it cannot take {list(seeds)}; "
                "pass one integer"
            )
        return start


class _Singles(Shard):
    """Gymnasium's SyncVectorEnv or AsyncVectorEnv."""

    @property
    def takes_masks(self) -> bool:
        return hasattr(self.env.unwrapped, "autoreset_mode")  # Both came with Gymnasium 1.1.

    def single(self, row: int) -> Any:
        envs = getattr(self.env.unwrapped, "envs", None)
        return envs and envs[row]

    def _seed(self, rows: Sequence[int], seeds: Sequence[int | None]) -> Any:
        return [*map(dict(zip(rows, seeds, strict=True)).get, range(self.count))]


class _CartPole(Shard):
    """Gymnasium's numpy CartPole. It ignores a reset mask, so its automatic reset is repeated here."""

    @property
    def can_autoreset(self) -> bool:
        return self.is_bare and self.mode == NEXT_STEP

    def autoreset(self, rows: Array, actions: Any, last: Step) -> Output:
        env = self.env
        env.state[:, rows] = env.np_random.uniform(env.low, env.high, (len(env.state), len(rows)))
        env.steps[rows], env.prev_done[rows] = 0, False
        return Output(env.state.T[rows].astype(np.float32), {}, len(rows))


class _Numbered(Shard):
    """An env whose infos have "env_id", which counts from 0 in each shard."""

    def step(self, rows: Sequence[int], actions: Any) -> Step:
        output, *outcome = super().step(rows, actions)
        return self._renumber(output), *outcome  # type: ignore[return-value]

    def _renumber(self, output: Output) -> Output:
        if self.first and isinstance(infos := output.infos, dict):
            for level in infos, infos.get("players", {}):
                if "env_id" in level:
                    level["env_id"] = level["env_id"] + self.first
        return output

    def _require_lockstep(self, batch_size: int) -> None:
        if batch_size not in (0, self.count):
            raise MismatchError(
                f"{self.name} has batch_size={batch_size} for {self.count} envs, so it returns only some of "
                "them from a step; build it without batch_size"
            )


class _Atari(_Numbered):
    """ale-py's AtariVectorEnv. Each env has its own generator."""

    takes_masks = True

    def __init__(self, env: Any, first: int) -> None:
        super().__init__(env, first)
        self._require_lockstep(env.unwrapped.batch_size)

    def follow(self, build_first: Callable[[], Any], in_place: bool) -> None:
        if not self.is_bare:
            super().follow(build_first, in_place)

    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Any = None) -> Output:
        return self._renumber(super().reset(rows, seeds, options))

    def autoreset(self, rows: Array, actions: Any, last: Step) -> Output:
        output, _, terminated, _ = last
        # With life_loss_info the game goes on after such an end, and that setting cannot be read.
        if output.infos["lives"][terminated].any():
            raise ShmvecError(
                f"{self.name} ended an episode with lives left, and only it knows whether a reset follows; "
                f'build it with autoreset_mode="{SAME_STEP}"'
            )
        return super().autoreset(rows, actions, last)

    def reseed(self, seeds: Sequence[int]) -> Output:
        return self.reset(range(self.count), seeds)

    def _seed(self, rows: Sequence[int], seeds: Sequence[int | None]) -> Any:
        return np.array([-1 if seed is None else seed for seed in seeds])


class _EnvPool(_Numbered):
    """It can step or reset any of its envs, and returns only those. Its seeds are fixed when it is built."""

    def __init__(self, env: Any, first: int) -> None:
        super().__init__(env, first)
        self.name, self.mode = "EnvPool" if self.is_bare else "a wrapped EnvPool", NEXT_STEP
        config = env.unwrapped.config
        self._require_lockstep(config["batch_size"])
        if config["max_num_players"] != 1:
            raise MismatchError("this EnvPool has several players in an env; only one is supported")

    @property
    def takes_masks(self) -> bool:
        return self.is_bare

    def follow(self, build_first: Callable[[], Any], in_place: bool) -> None:
        if not self.is_bare:
            super().follow(build_first, in_place)
        with contextlib.closing(build_first()) as first:
            if _seeds_of(first) != _seeds_of(self.env):
                return
        config = self.env.unwrapped.config
        if config.get("env_seed") or not in_place:
            raise MismatchError(
                f"the EnvPool for the envs from {self.first} on has the same seeds as one for those from 0 "
                "on; in make, pass seed=s + shmvec.env_index()"
            )
        self._rebuild(seed=config["seed"] + self.first)  # It gives env i `seed + i`.

    def step(self, rows: Sequence[int], actions: Any) -> Step:
        if not self.is_bare or len(rows) == self.count:
            return super().step(rows, actions)
        obs, rewards, terminated, truncated, infos = self.env.step(actions, np.array(rows, np.int32))
        return self._renumber(Output(obs, infos, len(rows))), rewards, terminated, truncated

    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Any = None) -> Output:
        if any(seed is not None for seed in seeds):
            warnings.warn(
                "an EnvPool's seeds are fixed when it is built, so the seed is ignored; pass seed= in make",
                SeedIgnored,
                stacklevel=1,
            )
        if len(rows) == self.count:
            return self._renumber(super().reset(rows, (), options))
        self._require_masks(rows)
        obs, infos = self.env.reset(np.array(rows, np.int32), options=options)
        return self._renumber(Output(obs, infos, len(rows)))

    def autoreset(self, rows: Array, actions: Any, last: Step) -> Output:
        """A step, whose actions it ignores. With episodic_life, `reset` would begin a new game instead."""
        return self.step(rows.tolist(), actions)[0]

    def reseed(self, seeds: Sequence[int]) -> Output:
        self._rebuild(seed=seeds[0] // 2)  # Halved, since the last env's seed must fit in an int32 too.
        return self.reset(range(self.count), ())

    def render(self, row: int) -> Any:
        frames = self.env.unwrapped.render(row)
        return None if frames is None else frames[0]

    def _rebuild(self, seed: int) -> None:
        old = self.env.unwrapped
        config = old.config | {"seed": seed} | ({"env_seed": []} if "env_seed" in old.config else {})
        new = type(old)(type(old.spec)(old.spec.gen_config(**config)))
        vars(new).update({name: value for name, value in vars(old).items() if name.startswith("_render")})
        old.close()
        if self.is_bare:
            self.env = new
            return
        wrapper = self.env
        while wrapper.env is not old:
            wrapper = wrapper.env
        wrapper.env = new


def _seeds_of(pool: Any) -> Any:
    config = pool.unwrapped.config
    return config["seed"], config.get("env_seed")


# By name, so that no library is imported. A subclass may step or reset otherwise, so it does not count.
_KNOWN: dict[str, type[Shard]] = {
    "gymnasium.vector.sync_vector_env.SyncVectorEnv": _Singles,
    "gymnasium.vector.async_vector_env.AsyncVectorEnv": _Singles,
    "gymnasium.envs.classic_control.cartpole.CartPoleVectorEnv": _CartPole,
    "ale_py.vector_env.AtariVectorEnv": _Atari,
}


def shard_of(env: Any, first: int) -> Shard:
    kind = type(env.unwrapped)
    if any(base.__module__.startswith("envpool.") for base in kind.__bases__):  # It has a class per task.
        return _EnvPool(env, first)
    return _KNOWN.get(f"{kind.__module__}.{kind.__qualname__}", Shard)(env, first)

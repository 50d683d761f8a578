"""Driver and PlainVecEnv, each beside a small pipe-based class of the same shape.

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import multiprocessing
from types import SimpleNamespace

import numpy as np

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, SLICE_SECONDS, interleave, repeat
from shmvec.cli.arguments import duration, whole_number


class Camera:
    """An embodied env that costs next to nothing, and shows an image of DreamerV3's size."""

    flag = SimpleNamespace(shape=(), dtype=bool)
    obs_space = dict.fromkeys(("is_first", "is_last", "is_terminal"), flag) | {
        "image": SimpleNamespace(shape=(64, 64, 3), dtype=np.uint8),
        "reward": SimpleNamespace(shape=(), dtype=np.float32),
    }
    act_space = {"reset": flag, "action": SimpleNamespace(shape=(6,), dtype=np.float32)}

    def __init__(self):
        self.image, self.t = np.ones((64, 64, 3), np.uint8), 0

    def step(self, action):
        self.t = 0 if action["reset"] else self.t + 1
        flags = {"is_first": self.t == 0, "is_last": self.t == 200, "is_terminal": False}
        return {"image": self.image, "reward": np.float32(1), **flags}


class PointMass:
    """A hand-written env of a few microseconds, with the dimensions of a small quadruped."""

    obs_dim, act_dim = 36, 12

    def reset(self):
        self.state, self.t = np.zeros(self.obs_dim), 0
        return self.state.copy()

    def step(self, action):
        self.state[: self.act_dim] += action
        self.t += 1
        return self.state.copy(), float(self.state[0]), False, self.t == 200, {}


class Pipes:
    """A process for each of `shares`, which answers each message with `answer(envs, message)`."""

    def __init__(self, shares, answer):
        self.pipes, self.processes = [], []
        context = multiprocessing.get_context("fork")
        for fns in shares:
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=self.serve, args=(theirs, fns, answer), daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    @staticmethod
    def serve(pipe, fns, answer):
        envs = [make() for make in fns]
        while True:
            pipe.send(answer(envs, pipe.recv()))

    def ask(self, messages):
        for pipe, message in zip(self.pipes, messages, strict=True):
            pipe.send(message)
        return [pipe.recv() for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


class PipeDriver(Pipes):
    """A process for each env, as in embodied, but with blocking reads where that one polls."""

    def __init__(self, fns):
        super().__init__([[make] for make in fns], lambda envs, action: envs[0].step(action))
        self.envs, self.callbacks = range(len(fns)), []
        self.actions = {"reset": np.ones(len(fns), bool)}
        self.on_step = self.callbacks.append

    def __call__(self, policy, steps):
        for _ in range(0, steps, len(self.envs)):
            results = self.ask([{key: x[env] for key, x in self.actions.items()} for env in self.envs])
            obs = {key: np.array([result[key] for result in results]) for key in results[0]}
            _, actions, outputs = policy(None, obs)
            if (last := obs["is_last"]).any():
                actions = {key: (x.T * ~last).T for key, x in actions.items()}
            self.actions, columns = actions | {"reset": last}, obs | actions | outputs
            for env in self.envs:
                transition = {key: x[env] for key, x in columns.items()}
                for callback in self.callbacks:
                    callback(transition, env)


class PipePlain(Pipes):
    """Each worker steps its share of the envs, and answers with one message of stacked arrays."""

    def __init__(self, fns, num_workers):
        self.size = -(-len(fns) // num_workers)
        self.starts = range(0, len(fns), self.size)
        super().__init__([fns[start : start + self.size] for start in self.starts], self.answer)

    @staticmethod
    def answer(envs, actions):
        if actions is None:
            return np.array([env.reset() for env in envs])
        rows, final = [], {}
        for index, (env, action) in enumerate(zip(envs, actions, strict=True)):
            obs, reward, terminated, truncated, _ = env.step(action)
            if truncated and not terminated:
                final[index] = obs
            rows.append((env.reset() if terminated or truncated else obs, reward, terminated, truncated))
        return *map(np.array, zip(*rows, strict=True)), final

    def reset(self):
        return np.concatenate(self.ask([None] * len(self.pipes)))

    def step(self, actions):
        replies = self.ask([actions[start : start + self.size] for start in self.starts])
        *columns, finals = zip(*replies, strict=True)
        shares = zip(self.starts, finals, strict=True)
        final = {start + index: obs for start, share in shares for index, obs in share.items()}
        return *map(np.concatenate, columns), final


def driving(driver, count):
    """The callback keeps the latest transitions, as a replay buffer does."""
    kept = collections.deque(maxlen=64 * count)
    actions = {"action": np.ones((count, 6), np.float32)}
    driver.on_step(lambda transition, env: kept.append(transition))
    return repeat(lambda: driver(lambda carry, obs: (carry, actions, {}), steps=count), count)


def stepping(envs, count):
    actions = np.full((count, PointMass.act_dim), 0.01)
    envs.reset()
    return repeat(lambda: envs.step(actions), count)


# The env, how many, the two classes with their arguments, the loop, and the least ratio.
CASES = {
    "Driver": (Camera, 16, PipeDriver, shmvec.Driver, {}, driving, 4),
    "PlainVecEnv": (PointMass, 64, PipePlain, shmvec.PlainVecEnv, {"num_workers": 2}, stepping, 1.3),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=whole_number(1), default=ROUNDS, help="default: %(default)s")
    parser.add_argument("--slice", type=duration, default=SLICE_SECONDS, metavar="S", help="seconds a turn")
    args = parser.parse_args(argv)
    rows, all_met = [], True
    for name, (env, count, piped, shared, options, loop, target) in CASES.items():
        fns = [env] * count
        with contextlib.closing(piped(fns, **options)) as baseline, shared(fns, **options) as ours:
            contenders = {"shmvec": loop(ours, count), "pipes": loop(baseline, count)}
            results = interleave(contenders, rounds=args.rounds, seconds=args.slice)
        ratio = results.ratio("shmvec", "pipes")
        all_met &= (met := ratio.median >= target)
        rows.append([name, count, *map(results.rate, contenders), ratio, f"{target:g} {verdict(met)}"])
    print(hardware(describe_machine()), end="\n\n")
    print(markdown(["front", "envs", "steps/s", "steps/s by pipes", "ratio (quartiles)", "target"], rows))
    return int(not all_met)


if __name__ == "__main__":
    raise SystemExit(main())

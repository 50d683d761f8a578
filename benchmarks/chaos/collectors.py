"""The classes that run a policy. After Ctrl-C they lose nothing, but a Driver may begin new episodes."""

from __future__ import annotations

from types import FrameType

import numpy as np

import shmvec
from benchmarks.chaos.envs import (
    RESET,
    Policy,
    Seeded,
    State,
    Witness,
    act,
    act_and_keep_head,
    act_on_vector,
    witness_for,
)
from benchmarks.chaos.faults import Subject
from benchmarks.chaos.model import Row, SerialModel, require, state_of

ENVS, WORKERS, HORIZON = 6, 3, 5


class Rollouts(Subject):
    arguments = {}  #: Of the collector.
    in_workers = False

    def start(self):
        arguments = self.options | self.arguments | {"num_workers": WORKERS, "info_keys": ["steps"]}
        self.owner = self.stack.enter_context(shmvec.RolloutCollector([Witness] * ENVS, HORIZON, **arguments))
        self.returns = np.zeros(ENVS)
        rollout = self.collect()
        self.model = SerialModel(rollout.obs[0])
        self.check(rollout)

    def collect(self):
        return self.owner.collect(act_and_keep_head, in_workers=self.in_workers)

    def advance(self):
        last, last_obs = self.last, self.last.obs.copy()
        finished, rollout = self.attempt(self.collect)
        require(np.array_equal(last.obs, last_obs), "a rollout changed after it was returned")
        if finished:
            self.check(rollout)

    def check(self, rollout):
        obs, episodes = np.concatenate([rollout.obs, rollout.next_obs[None]]), []
        require(
            list(map(state_of, obs[0])) == self.model.seen,
            "a gap between rollouts",
            self.model.seen,
            obs[0, :, :4],
        )
        require(np.array_equal(rollout.actions, act(0, rollout.obs)), "wrong actions", rollout.actions)
        require(np.array_equal(rollout.extras["head"], rollout.obs[..., :4]), "wrong extras", rollout.extras)
        finals = dict(zip(zip(*rollout.final_index, strict=True), rollout.final_obs, strict=True))
        for at in np.ndindex(HORIZON, ENVS):
            (t, env), restarted, final_obs = at, rollout.restarted[at], finals.get(at)
            outcome = rollout.rewards[at], rollout.terminated[at], rollout.truncated[at]
            require((final_obs is not None) == rollout.truncated[at], "a misplaced final observation", at)
            if restarted:
                require(np.array_equal(final_obs, obs[at]), "not the last observation before the failure", at)
            row = Row(env, obs[t + 1, env], *outcome, None if restarted else final_obs, restarted)
            self.model.check(row, int(rollout.actions[at]))
            reached = 0 if restarted else state_of(obs[at]).steps + 1
            require(rollout.infos["steps"][at] == reached, "a wrong info", rollout.infos, at)
            self.returns[env] += row.reward
            if row.terminated or row.truncated:
                episodes += [] if restarted else [self.returns[env]]
                self.returns[env] = 0
        require(
            rollout.episode_returns.tolist() == episodes, "wrong returns", rollout.episode_returns, episodes
        )
        self.last = rollout
        self.rows += HORIZON * ENVS


class GroupedRollouts(Rollouts):
    arguments = {"groups": 2}


class ReadyRollouts(Rollouts):
    arguments = {"batch_size": 2}


class WorkerRollouts(Rollouts):
    in_workers = True


class BackgroundRollouts(Rollouts):
    def collect(self):
        return self.owner.collect_async(act_and_keep_head).result()


class Transitions(Subject):
    """A Driver. An episode begins only after an end, a restart or an interrupt, and has no gap."""

    def start(self):
        options = self.options | {"num_workers": WORKERS}
        self.owner = self.stack.enter_context(shmvec.Driver([Witness] * ENVS, options=options))
        self.owner.on_step(self.keep)
        self.kept: list[tuple[int, dict]] = []
        self.seen = [State(env, 0) for env in range(ENVS)]
        self.interrupted = False  # Since the last call that finished.

    def keep(self, transition, env):
        self.kept.append((env, transition))

    def interruptible(self, frame: FrameType | None) -> bool:
        """A callback that is interrupted is not repeated, so its transition would be lost by design."""
        return super().interruptible(frame) and frame.f_code is not self.keep.__code__

    @staticmethod
    def policy(carry, obs):
        return carry, {"action": act(0, obs["observation"])}, {}

    def advance(self):
        finished, _ = self.attempt(self.owner, self.policy, HORIZON * ENVS)
        self.interrupted |= not finished
        if finished:
            order = [env for env, _ in self.kept]
            require(order == list(range(ENVS)) * max(HORIZON, len(order) // ENVS), "lost callbacks", order)
            for env, transition in self.kept:
                self.check(env, transition)
            self.rows += len(self.kept)
            self.kept, self.interrupted = [], False

    def check(self, env, transition):
        state, last = state_of(transition["observation"]), self.seen[env]
        stepped = last.after(int(act(0, last.obs())))
        if state.life > last.life:
            allowed = [State(env, state.life)]
        elif last.terminated or last.truncated:
            allowed = [last.after(RESET)]
        else:
            allowed = [stepped] + [last.after(RESET), stepped.after(RESET)] * self.interrupted
        require(state in allowed, "a lost, repeated or stale step", state, allowed)
        first, ended = state.action == RESET, state.terminated or state.truncated
        expected = [first, ended, state.terminated, 0 if first else state.action]
        expected.append(0 if ended else act(0, state.obs()))
        got = [transition[key] for key in ("is_first", "is_last", "is_terminal", "reward", "action")]
        require(got == expected, "a wrong transition", got, expected)
        self.seen[env] = state


def play(seed: int, offset: int) -> list[State]:
    """The states of one episode of a `Seeded` env."""
    states = [Seeded.first_state(seed)]
    while not (states[-1].terminated or states[-1].truncated):
        states.append(states[-1].after(int(act(offset, states[-1].obs()))))
    return states


class Episodes(Subject):
    """Episode k has the latest weights, and the same seed as in a sampler with no workers or faults."""

    def start(self):
        self.policy = Policy()
        self.serial = self.stack.enter_context(
            shmvec.EpisodeSampler(Seeded, self.policy, max_steps=1, num_workers=0)
        )
        self.owner = self.stack.enter_context(
            shmvec.EpisodeSampler(Seeded, self.policy, num_workers=WORKERS, **self.options)
        )

    def advance(self):
        count = self.rng.randint(1, 2 * WORKERS)
        self.policy.offset += 1
        finished, episodes = self.attempt(self.owner.sample, count)
        if not finished:
            return
        seeds = [episode.seed for episode in self.serial.sample(count)]
        require([episode.seed for episode in episodes] == seeds, "episodes were lost or repeated", seeds)
        for episode in episodes:
            states = play(episode.seed, int(self.policy.offset))
            require(list(map(state_of, episode.obs)) == states, "a wrong episode", episode, states)
            actions = [state.action for state in states[1:]]
            require(episode.actions.tolist() == episode.rewards.tolist() == actions, "wrong steps", episode)
            require(episode.terminated == states[-1].terminated != episode.truncated, "wrong flags", episode)
            self.rows += len(episode)


class Evaluations(Subject):
    """Evaluation k gives what it gives in an evaluator with no workers and no faults."""

    def start(self):
        self.serial, self.owner = (
            self.stack.enter_context(shmvec.ParameterEvaluator(Seeded, policy=act_on_vector, **options))
            for options in ({"num_workers": 0}, self.options | {"num_workers": WORKERS})
        )

    def advance(self):
        params = np.array(
            [[self.rng.randrange(1000)] for _ in range(self.rng.randint(1, 2 * WORKERS))], float
        )
        finished, result = self.attempt(self.owner, params)
        if finished:
            (*arrays, infos), (*expected, expected_infos) = result, self.serial(params)
            same = all(map(np.array_equal, arrays, expected)) and list(infos) == list(expected_infos)
            require(same, "evaluations were lost, repeated or wrong", result, expected)
            self.rows += len(params)


class Fragments(Subject):
    """A WorkerSet. Each env's fragments join without a gap until its worker is replaced."""

    overlap = 0  # One call is tried on four processes at most.

    def start(self):
        options = {name: value for name, value in self.options.items() if name != "start_method"}
        self.policy = Policy()
        self.owner = self.stack.enter_context(
            shmvec.WorkerSet(
                witness_for,
                self.policy,
                num_workers=WORKERS,
                envs_per_worker=ENVS // WORKERS,
                env_config={"envs_per_worker": ENVS // WORKERS},
                fragment_length=HORIZON,
                **options,
            )
        )
        self.seen = [State(env, 0) for env in range(ENVS)]
        self.offsets: list[int] = []  # Those that the next fragments may have been sampled with.

    def advance(self):
        self.policy.offset += 1
        while not self.attempt(self.owner.sync_weights)[0]:
            pass
        self.offsets.append(int(self.policy.offset))
        finished, fragments = self.attempt(self.owner.sample)
        if not finished:
            return
        envs = [state_of(fragment.obs[0]).index for fragment in fragments]
        require(sorted(set(envs)) == list(range(ENVS)), "fragments are missing", envs)
        for env, fragment in zip(envs, fragments, strict=True):
            self.check(env, fragment)
        self.offsets = []
        require(
            self.owner.stats()["steps"] == self.rows, "steps were miscounted", self.owner.stats(), self.rows
        )

    def check(self, env, fragment):
        fresh = any(np.array_equal(fragment.actions, act(offset, fragment.obs)) for offset in self.offsets)
        require(fresh and len(fragment) == HORIZON, "stale weights or a wrong length", fragment)
        state = self.seen[env]
        if (life := state_of(fragment.obs[0]).life) > state.life:
            state = State(env, life)
        for t, next_obs in enumerate(fragment.next_obs):
            require(state_of(fragment.obs[t]) == state, "a lost or repeated step", fragment.obs[t], state)
            state = state.after(int(fragment.actions[t]))
            got = state_of(next_obs), fragment.rewards[t], fragment.terminated[t], fragment.truncated[t]
            expected = state, state.action, state.terminated, state.truncated
            require(got == expected and fragment.infos[t] == state.info(), "a wrong step", got, expected)
            if state.terminated or state.truncated:
                state = state.after(RESET)
        self.seen[env] = state
        self.rows += len(fragment)

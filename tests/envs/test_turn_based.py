import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from pettingzoo import AECEnv
from pettingzoo.classic.chess import chess, chess_utils
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.go import go
from pettingzoo.classic.rlcard_envs import leduc_holdem, texas_holdem
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe

import shmvec
from tests.envs.reward_envs import Serial, assert_rollouts_are_serial, row_of
from tests.support import assert_same


class LastOneStanding(AECEnv):
    """Move 1 knocks out the next player, and move 2 the mover. The mask is in the info."""

    metadata = {"name": "last_one_standing"}
    possible_agents = ["ann", "bob", "cy", "di"]

    def __init__(self, limit=9):
        self.limit = limit

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = self.possible_agents[:], "ann", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self._inform()

    def observe(self, agent):
        return np.array([self.possible_agents.index(agent), self.moves])

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self._clear_rewards()
        self._cumulative_rewards[mover] = 0
        at = self.agents.index(mover)
        order = self.agents[at + 1 :] + self.agents[: at + 1]
        if action:
            order.remove(loser := order[0] if action == 1 else mover)
            self.terminations[loser], self.rewards[loser] = True, -1
        if len(order) == 1:
            self.terminations[order[0]], self.rewards[order[0]] = True, 3
        elif self.moves == self.limit:
            self.truncations |= dict.fromkeys(order, True)
        self.agent_selection = order[0]
        self._inform()
        self._accumulate_rewards()
        self._deads_step_first()

    def _inform(self):
        mask = [True, self.moves % 2 == 1, True]
        self.infos = {
            agent: {"action_mask": mask, "moves": self.moves, "name": agent} for agent in self.agents
        }


GAMES = {
    "chess": chess.env,
    "connect four": connect_four.env,
    "go": partial(go.env, board_size=4),
    "hold'em": partial(texas_holdem.env, num_players=3),
    "leduc": leduc_holdem.env,
    "last one standing": partial(LastOneStanding, 5),
    "rock paper scissors": partial(rps.env, max_cycles=4),
    "tic-tac-toe": tictactoe.env,
}


def env_of(game):
    return lambda: shmvec.turn_based(game())


def first_legal(obs):
    return obs["action_mask"].argmax(axis=-1)


@pytest.mark.parametrize("name", GAMES)
def test_a_pool_plays_the_game_of_pettingzoos_own_loop_and_pickles_nothing(name):
    game, rng = GAMES[name](), np.random.default_rng(0)
    players = game.possible_agents
    with shmvec.Pool([env_of(GAMES[name])], autoreset_mode="Disabled", num_workers=1) as pool:
        for seed in range(1 if name == "chess" else 6):
            game.reset(seed=seed)
            batch, owed = pool.reset(seed=seed), np.zeros(len(players))
            before = pool.stats()["control_bytes"]
            for agent in game.agent_iter(60):
                observed, reward, terminated, truncated, info = game.last()
                number = players.index(agent)
                assert owed[number] == reward
                owed[number] = 0
                if terminated or truncated:
                    game.step(None)
                    continue
                assert not (batch.terminated or batch.truncated)
                obs = row_of(batch.obs, 0)
                assert obs["player"] == number
                assert obs["alive"].tolist() == [each in game.agents for each in players]
                parts = observed if isinstance(observed, dict) else {"observation": observed} | info
                np.testing.assert_array_equal(obs["observation"], parts["observation"])
                np.testing.assert_array_equal(obs["action_mask"], parts.get("action_mask", 1))
                game.step(action := rng.choice(obs["action_mask"].nonzero()[0]))
                batch = pool.step([action])
                owed += batch.rewards[0]
            assert (batch.terminated ^ batch.truncated) == (not game.agents)
            assert pool.stats()["control_bytes"] == before or not seed  # An info's form is sent once.


def test_players_that_are_out_are_skipped_and_the_last_one_ends_the_episode():
    env = shmvec.turn_based(LastOneStanding())
    obs, info = env.reset()
    assert_same(obs["action_mask"], np.array([1, 0, 1], np.int8))
    assert info == {"moves": 0}
    steps = [env.step(action) for action in (2, 1, 0, 1)]
    assert [(obs["player"], obs["alive"].sum()) for obs, *_ in steps[:3]] == [(1, 3), (3, 2), (1, 2)]
    assert [step[1].tolist() for step in steps] == [[-1, 0, 0, 0], [0, 0, -1, 0], [0] * 4, [0, 3, 0, -1]]
    assert [step[2:4] for step in steps] == [(False, False)] * 3 + [(True, False)]
    assert all(step[0] in env.observation_space and step[1] in env.reward_space for step in steps)


@pytest.mark.parametrize(("moves", "next_player"), [([0, 0, 0], 3), ([0, 1, 0], 0), ([0, 0, 2], 3)])
def test_a_truncated_game_ends_with_the_view_of_the_next_player(moves, next_player):
    env = shmvec.turn_based(LastOneStanding(limit=3))
    env.reset()
    obs, _, terminated, truncated, _ = [env.step(action) for action in moves][-1]
    assert (terminated, truncated) == (False, True)
    assert obs["player"] == next_player and obs["observation"].tolist() == [next_player, 3]


def test_an_illegal_move_loses_the_game():
    with shmvec.ShmVectorEnv([env_of(tictactoe.env)] * 2, num_workers=0) as envs:
        envs.reset()
        envs.step([4, 4])
        _, rewards, terminated, truncated, _ = envs.step([4, 0])
        assert rewards.tolist() == [[0, -1], [0, 0]] and terminated.tolist() == [True, False]
        assert not truncated.any() and envs.step([0, 1])[0]["action_mask"].sum(axis=1).tolist() == [9, 6]
        assert envs.get_attr("agent_selection") == ("player_1", "player_2")


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_it_passes_gymnasiums_checks_once_the_reward_is_one_number():
    check_env(gym.wrappers.TransformReward(shmvec.turn_based(rps.env()), np.sum), skip_render_check=True)


@pytest.mark.parametrize("game", [connect_four.env, LastOneStanding])
def test_rollouts_equal_a_serial_run_through_a_restart(game):
    make = env_of(game)
    with shmvec.RolloutCollector([make] * 2, 12, seed=0, num_workers=2, max_restarts=1) as collector:
        rollouts = [collector.collect(first_legal, in_workers=mode) for mode in (False, True, False)]
        assert_rollouts_are_serial(rollouts, make, 0)
        os.kill(collector.worker_pids[1], signal.SIGKILL)
        rollout = collector.collect(first_legal)
    assert np.argwhere(rollout.restarted).tolist() == [[0, 1]] and not rollout.rewards[0, 1].any()
    serial = Serial(make, None)
    for t in range(1, 12):
        np.testing.assert_equal(row_of(rollout.obs, (t, 1)), serial.obs)
        assert_same(rollout.rewards[t, 1], serial.step(rollout.actions[t, 1])[1])


def test_a_game_can_be_saved_and_copied_in_the_middle():
    with shmvec.Pool([env_of(connect_four.env)] * 2, num_workers=0) as pool:
        pool.reset()
        for column in 0, 1, 0, 1, 0, 1:
            pool.step([column], [0])
        pool.copy_env(0, [1])
        assert pool.step([0, 2]).rewards.tolist() == [[1, -1], [0, 0]]
        assert pool.step([1], [1]).rewards.tolist() == [[-1, 1]]


def test_a_game_that_keeps_a_player_who_is_out_is_an_error_and_no_hang():
    game = LastOneStanding()
    game._was_dead_step = lambda action: None
    (env := shmvec.turn_based(game)).reset()
    with pytest.raises(ValueError, match=r"'ann' is out.*_was_dead_step"):
        env.step(2)


def test_chess_goes_on_in_a_process_that_has_listed_no_moves(monkeypatch):
    with shmvec.Pool([lambda: shmvec.turn_based(chess.env())], num_workers=0) as pool:
        moves = pool.reset(seed=0).obs["action_mask"].argmax(1)
        state, expected = pool.state_dict(), pool.step(moves).obs
        monkeypatch.setattr(chess_utils, "actions_to_moves", {})
        monkeypatch.setattr(chess_utils, "moves_to_actions", {})
        pool.load_state_dict(state)
        assert_same(pool.step(moves).obs, expected)


class Uneven(LastOneStanding):
    def action_space(self, agent):
        return spaces.Discrete(len(agent))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (rps.parallel_env, "give a parallel env to MultiAgentVecEnv"),
        (lambda: rps.env, r"not a function; build one with a game's env\(\)"),
        (Uneven, r"'cy' has the action_space Discrete\(2\), but 'ann' has Discrete\(3\)"),
    ],
)
def test_what_is_no_game_of_equal_players_is_refused(build, message):
    with pytest.raises(TypeError, match=message):
        shmvec.turn_based(build())


@pytest.mark.parametrize(
    "cls", [shmvec.Pool, shmvec.MultiAgentVecEnv, partial(shmvec.RolloutCollector, horizon=1)]
)
def test_a_bare_game_is_pointed_to_turn_based(cls):
    with pytest.raises(TypeError, match=r"shmvec\.turn_based\(env\)"):
        cls([tictactoe.env], num_workers=0)

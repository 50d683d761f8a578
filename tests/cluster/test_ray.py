"""Real Ray on loopback: a private cluster, then two nodes of which one is killed. See scenario.py."""

import pytest

from tests.cluster.isolation import seen_on_ray
from tests.workerset.parts import assert_same_fragments, league_across_a_restart


@pytest.fixture(scope="module")
def seen():
    return seen_on_ray()


def test_functions_and_worker_init_run_in_an_actor(seen):
    assert (seen["list"], seen["init"]) == ([1, 2, 3], "1")


def test_the_example_gives_the_numbers_of_the_local_backend(seen):
    on_ray, local = seen["example"]
    assert on_ray == local and len(local) == 3


def test_actors_accelerate_their_envs(seen):
    assert "ClipAction" in seen["accelerated"]


@pytest.mark.parametrize("cluster", ["private", "two nodes"])
def test_ray_stays_on_loopback_without_its_dashboard(seen, cluster):
    commands, addresses = seen[cluster]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_only_a_cluster_that_was_started_here_is_shut_down(seen):
    assert seen["private ended"] and seen["still connected"]
    assert not seen["environ changes"] & {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"}


def test_a_running_cluster_is_joined(seen):
    assert seen["joined"] == seen["nodes"][0]


def test_resources_that_are_not_there_give_an_error(seen):
    assert "worker 1 needs {'moon': 1}" in seen["lacking"][2]
    kind, _, message, _ = seen["no room"]
    assert kind == "EnvTimeoutError" and "start_timeout=0.1 s. It needs {'CPU': 1, 'GPU': 1}" in message


def test_a_hung_actor_times_out_with_its_stack(seen):
    kind, _, message, _ = seen["hung"]
    assert kind == "EnvTimeoutError" and "step_timeout=1 s" in message and "in <lambda>" in message


def test_a_crash_is_not_taken_for_a_hang(seen):
    assert seen["crashed"][0] == "WorkerDiedError"


def test_ray_is_not_started_again_after_the_user_has_shut_it_down(seen):
    error, connected = seen["shut down"]
    assert error[0] == "UsageError" and not connected


def test_the_worker_of_a_killed_node_is_replaced_and_gets_the_current_weights(seen):
    head, other = seen["nodes"]
    assert (seen["before"], seen["after"]) == ([head, other], [head, head])
    last = seen["ray"][-1]
    assert (last.worker_index, last.weights_version, last.t[0]) == (2, 1, 0)
    assert last.extras["score"] == pytest.approx(last.obs @ [0, 1, 2, 3])
    assert [(w["restarts"], w["weights_sent"]) for w in seen["stats"]["workers"]] == [(0, 2), (1, 3)]


def test_both_backends_give_the_same_fragments_even_across_a_failure(seen):
    assert [fragment.worker_index for fragment in seen["ray"]] == [1, 1, 2, 2, 1, 1, 1, 1, 2, 2]
    assert_same_fragments(seen["ray"], seen["local"])


def test_both_backends_give_the_same_recurrent_self_play_even_across_a_failure(seen):
    assert_same_fragments(seen["league"], league_across_a_restart("local"))


def test_actors_own_pools_that_get_their_variables_and_end_with_them(seen):
    assert seen["environ"] == [[], ["w1", "w1"], ["w2", "w2"]]
    assert seen["processes ended"] == (5, True)


def test_an_exception_from_the_users_script_arrives_as_its_own_class(seen):
    assert seen["error"] == ("Odd", True, "boom", ["Raised by worker 1."])

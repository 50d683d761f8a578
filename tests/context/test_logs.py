import logging
import logging.handlers
import os

import pytest

import shmvec
from tests.support import Counter, Probe, counters, run_script


class Talking(Counter):
    def __init__(self):
        super().__init__()
        self.log = logging.getLogger("robot.arm")
        self.log.info("built %d", shmvec.env_index())

    def step(self, action):
        self.log.debug("too fine")
        self.log.info("step", extra={"action": action, "env": self})
        return super().step(action)

    def close(self):
        self.log.info("closed")


@pytest.mark.parametrize("method", [None, "fork", "forkserver"])
def test_records_have_arrived_when_the_call_returns(method, caplog):
    caplog.set_level(logging.INFO, "robot")
    with shmvec.Pool([Talking] * 2, num_workers=2, start_method=method) as pool:
        assert sorted(caplog.messages) == ["built 0", "built 1"]
        pool.reset()
        for _ in range(20):
            caplog.clear()
            pool.step([3, 4])
            seen = sorted((each.action, each.process, each.name, each.funcName) for each in caplog.records)
            assert seen == [(3 + i, pid, "robot.arm", "step") for i, pid in enumerate(pool.worker_pids)]
        caplog.clear()
    assert caplog.messages == ["closed"] * 2


def test_many_records_in_one_step_and_the_last_before_a_crash(caplog):
    def talk(_):
        for number in range(3000):
            logging.getLogger("robot").warning("%d", number)
        try:
            {}["wheel"]
        except KeyError:
            logging.getLogger("robot").exception("lost")
        os._exit(3)

    with shmvec.Pool(counters(1, on_step=talk)) as pool, pytest.raises(shmvec.WorkerDiedError):
        pool.reset()
        pool.step([0])
    assert caplog.messages == [*map(str, range(3000)), "lost"]
    assert "KeyError: 'wheel'" in caplog.text


def test_an_env_that_logs_without_end_still_counts_as_hung():
    def chatter(_):
        while True:
            logging.getLogger("robot").warning("waiting")

    with (
        shmvec.Pool(counters(1, on_step=chatter), step_timeout=0.5) as pool,
        pytest.raises(shmvec.EnvTimeoutError),
    ):
        pool.reset()
        pool.step([0])


def test_a_handler_that_is_added_later_gets_records():
    with shmvec.Pool([Probe]) as pool:
        handler, log = logging.handlers.BufferingHandler(9), logging.getLogger("latecomer")
        log.addHandler(handler)
        pool.call("run", lambda _: logging.getLogger("latecomer").error("hello"))
        log.removeHandler(handler)
    assert [record.getMessage() for record in handler.buffer] == ["hello"]


def test_each_handler_writes_a_record_once(tmp_path):
    (tmp_path / "robot.py").write_text(
        "import logging, sys, shmvec, tests.support\n"
        "log = logging.getLogger('robot')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
        "log.setLevel('ERROR')\n"
        "log.propagate = False\n"
        "def make():\n"
        "    log.addHandler(logging.FileHandler(f'env{shmvec.env_index()}.log'))\n"
        "    log.info('made')\n"
        "    return tests.support.Counter()\n"
    )
    source = """
        import logging, robot, shmvec
        robot.log.setLevel("INFO")
        robot.log.addHandler(logging.FileHandler("run.log"))
        shmvec.Pool([robot.make] * 2, num_workers=2).close()
    """
    assert run_script(source, tmp_path) == "made\n" * 2
    assert [(tmp_path / f"{name}.log").read_text().count("made") for name in ("run", "env0", "env1")] == [
        2,
        1,
        1,
    ]


def test_an_env_may_set_up_logging_if_the_script_has_not(tmp_path):
    source = """
        import logging, shmvec
        from tests.support import Counter
        def make():
            logging.basicConfig(level="INFO", stream=sys.stdout, format="%(processName)s %(message)s")
            logging.info("mine")
            return Counter()
        shmvec.Pool([make]).close()
    """
    assert run_script(source, tmp_path) == "shmvec-worker-0 mine\n"

"""ENV, `--env-kwargs` and `--env-wrapper`, as people type them."""

import json
import math
import shlex
import subprocess
import sys

import pytest

from shmvec.bench.search import Setting
from shmvec.cli.arguments import BadUsage
from shmvec.cli.literals import keywords_source, parse_keywords
from shmvec.cli.loading import load
from shmvec.cli.main import main
from shmvec.cli.snippet import code
from shmvec.server.folder import VARIABLE

LABEL = "'); 1 / 0  # \"\n"
SOURCE = """\
import gymnasium

{imports}


class Room(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, size=SIZE, label="é"):
        self.size, self.label = size, label

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.size, {{}}

    def step(self, action):
        return self.size, 0.0, False, False, {{}}


def plus(env, amount):
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs + amount, None)


def rooms(count=3):
    return [lambda size=size: Room(size) for size in range(count)]


def nothing():
    return []


ROOMS = rooms()

if __name__ == "__main__":
    raise SystemExit("the script ran")
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the file, with a neighbour that it imports. What the test imports is forgotten after it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(VARIABLE, str(tmp_path / "sockets"))
    monkeypatch.chdir(tmp_path)

    def write(name="lab.py", imports="from sizes import SIZE", **how):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.with_name("sizes.py").write_text("SIZE = 7\n")
        path.write_text(SOURCE.format(imports=imports), **{"encoding": "utf-8"} | how)
        return path

    yield write
    for name, module in sys.modules.copy().items():
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("3", 3), ("-1e-3", -0.001), ("1_000", 1000), ("-inf", -math.inf), (" 3\r", 3)],
        *[("Infinity", math.inf), ("[-Infinity]", [-math.inf]), ("\u00b5m", "\u00b5m")],
        *[("true", True), ("False", False), ("FALSE", False), ("None", None), ("null", None)],
        *[("rgb_array", "rgb_array"), ("'3'", "3"), ('"no"', "no"), ("''", ""), ("two words", "two words")],
        *[("4x4", "4x4"), ("007", "007"), ("1.2.3", "1.2.3"), ("1#2", "1#2"), ("a,b", "a,b"), ("...", "...")],
        *[
            ("http://h:80/a?b=1", "http://h:80/a?b=1"),
            ("pkg.mod:f", "pkg.mod:f"),
            ("a-b", "a-b"),
            ("-x", "-x"),
        ],
        *[("runs/try (2)/m.xml", "runs/try (2)/m.xml"), ("~/m.xml", "/home/u/m.xml"), ("'~/m'", "~/m")],
        *[("84,84", (84, 84)), ("(1,)", (1,)), ("[SF,FG]", ["SF", "FG"]), ("[1, [inf]]", [1, [math.inf]])],
        *[('{"a": true}', {"a": True}), ("{a:1}", {"a": 1}), ("dict(a=1, b='x')", {"a": 1, "b": "x"})],
    ],
)
def test_values_are_read_and_written_back(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    parsed = parse_keywords([f"key:{text}", f"lambda:{text}"], "--env-kwargs")
    assert repr(parsed) == repr({"key": expected, "lambda": expected})
    assert eval(f"dict({', '.join(keywords_source(parsed))})") == parsed


@pytest.mark.parametrize(
    "text",
    [
        "open('made', 'w')",
        "[1, 2",
        "'it",
        "2**10",
        "1/3",
        "np.pi",
        "lambda x: x",
        "no",
        "none",
        "[a.b]",
        "“x”",
        "false,map_name:8x8",
        "0.5 size=3",
    ],
)
def test_what_is_no_literal_is_refused_with_a_way_to_pass_it_as_text(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadUsage) as refusal:
        parse_keywords([f"key:{text}"], "--env-kwargs")
    words = shlex.split(str(refusal.value).partition("For text, write ")[2])
    assert parse_keywords(words, "--env-kwargs") == {"key": text}
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("file", "typed", "how"),
    [
        ("lab.py", "lab.py", {}),
        ("my envs/lab.py", "~/my envs/lab.py", {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ('it\'s: "x"/my lab-v1.2.py', './it\'s: "x"/my lab-v1.2.py', {}),
        ("envs/random.py", "envs/random.py", {}),
        ("src/labs/lab.py", "src/labs/lab.py", {"imports": "from .sizes import SIZE"}),
    ],
)
def test_a_file_loads_and_so_does_the_code_for_it(write, file, typed, how):
    path = write(file, **how)
    if "imports" in how:
        path.with_name("__init__.py").touch()
    envs = load(f"{typed}:Room", [f"label:{LABEL!r}"], [[f"{typed}:plus", "amount:2"]])
    env = envs.factories[0]()
    assert (env.reset()[0], env.unwrapped.label) == (9, LABEL)

    script = code(envs, Setting(2, 1, 2)) + "\nprint(envs.reset()[0], envs.get_attr('label'))\nenvs.close()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd="/")
    assert done.stdout == f"[9 9] {(LABEL,) * 2}\n", done.stderr


@pytest.mark.parametrize(("name", "keywords"), [("rooms", ["count:4"]), ("ROOMS", [])])
def test_a_list_gives_each_env_its_own_factory(write, name, keywords):
    write()
    envs = load(f"lab.py:{name}", keywords, [["lab.plus", "amount:10"]])
    envs = envs if envs.listed else envs.as_list()
    assert [fn().reset()[0] for fn in envs.factories] == [10, 11, 12, 13][: 3 + len(keywords)]
    exec(code(envs, Setting(2, 0, 2)), scope := {})
    with scope["envs"] as made:
        assert made.reset()[0].tolist() == [10, 11]


@pytest.mark.parametrize("env", ["CartPole-v1", "shmvec/CartPole-v1"])
def test_keywords_reach_an_id(env):
    exec(code(envs := load(env, ["max_episode_steps:1"]), Setting(1, 0, 1)), scope := {})
    with scope["envs"] as made:
        made.reset()
        assert made.step([0])[3].all()
    (single := envs.factories[0]()).reset()
    assert single.step(0)[3]


def test_a_command_takes_a_list_from_a_file_in_clean_processes(write, capfd):
    write("my envs/my lab.py")
    assert main(["bench", "my envs/my lab.py:rooms", "--seconds", "0.1", "--no-sb3", "--json"]) == 0
    data = json.loads(capfd.readouterr().out)
    assert (data["num_envs"], data["absent"]) == (3, {})


@pytest.mark.usefixtures("forked_hosts")
@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("check lab.py", 1, "as in 'lab.py:make_env'"),
        ("check lap.py:Room", 1, "did you mean 'lab.py'"),
        ("check lab.py:Rooom", 1, "did you mean 'Room'"),
        ("check lab.Room", 1, "write module:factory"),
        ("check my/lab:Room", 1, "nor a path that ends in .py"),
        ("check ''", 1, "unknown env id"),
        ("check exits.py:make", 1, "exits when it is imported"),
        ("check broken.py:make", 1, "SyntaxError"),
        ("check lab.py:plus", 1, "give env:VALUE with --env-kwargs"),
        ("check lab.py:nothing", 1, "is empty"),
        ("check lab.py:Room --env-kwargs size=3", 2, "write size:3"),
        ("check lab.py:Room --env-kwargs size: 3", 2, "no space after the colon"),
        ("check lab.py:Room --env-kwargs label:two words", 2, "quote a value that has spaces"),
        ("check lab.py:ROOMS --env-kwargs size:3", 2, "takes no --env-kwargs"),
        ("check CartPole-v1 --env-kwargs render_mod:ansi", 1, "did you mean 'render_mode'"),
        ("check FrozenLake-v1 --env-kwargs map_name:5x5", 1, "KeyError: '5x5'"),
        ("tune FrozenLake-v1 --env-kwargs map_name:5x5", 1, "KeyError: '5x5'"),
        ("check shmvec/CartPole-v1 --env-kwargs colour:red", 1, "unknown setting 'colour'"),
        ("check CartPole-v1 --env-wrapper TimeLimit", 1, "as in 'gymnasium.wrappers.TimeLimit'"),
        ("check CartPole-v1 --env-wrapper gymnasium.wrappers.Timelimit", 1, "did you mean 'TimeLimit'"),
        ("check CartPole-v1 --env-wrapper gymnasium.wrappers.TimeLimit", 1, "a value for max_episode_steps"),
        ("check CartPole-v1 --env-wrapper lab.plus lab.plus", 2, "each wrapper its own --env-wrapper"),
        ("check shmvec/CartPole-v1 --env-wrapper lab.plus amount:1", 2, "goes around single envs"),
        ("bench lab.py:rooms --num-envs 4", 2, "more than the 3 factories"),
        ("serve CartPole-v1 --name unused", 2, "--num-envs is required"),
        ("serve lab.py:Room --name unused --num-envs 1 --env-kwargs sise:1", 1, "did you mean 'size'"),
    ],
)
def test_each_mistake_gives_one_line(write, capfd, line, status, expected):
    folder = write().parent
    (folder / "exits.py").write_text("import sys\nsys.exit()\n")
    (folder / "broken.py").write_text("def make(:\n")
    assert main(shlex.split(line)) == status
    out, err = capfd.readouterr()
    assert expected in err and (out, err.count("\n")) == ("", 1)

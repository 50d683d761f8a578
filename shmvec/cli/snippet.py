"""The code that builds the envs of a command line, with the settings that `shmvec tune` chose."""

from __future__ import annotations

from shmvec.bench.kinds import EMBODIED, GYMNASIUM, TURN_BASED, class_name
from shmvec.bench.search import Setting
from shmvec.cli.literals import keywords_source
from shmvec.cli.loading import Call, NamedEnvs
from shmvec.envs.block import BlockFactory


def code(envs: NamedEnvs, setting: Setting, kind: str = GYMNASIUM, horizon: int | None = None) -> str:
    """What it needs, and on the last line the statement that makes the pool, or the collector."""
    setup = [*envs.call.found.setup, *(line for each in envs.wrappers for line in each.found.setup)]
    layers = [_call(wrapper, "env") for wrapper in envs.wrappers]
    layers += ["shmvec.turn_based(env)"] * (kind == TURN_BASED)
    lines = list(dict.fromkeys([*setup, "import shmvec"]))
    if layers:
        lines += ["", "def wrap(env):", *(f"    env = {layer}" for layer in layers), "    return env", ""]
    env_fns = _env_fns(envs, setting.num_envs, bool(layers))
    return "\n".join([*lines, _statement(env_fns, setting, kind, horizon)])


def _statement(env_fns: str, setting: Setting, kind: str, horizon: int | None) -> str:
    options = f"num_workers={setting.num_workers}"
    if setting.groups > 1:
        options += f", groups={setting.groups}"
    elif setting.batch_size < setting.num_envs:
        options += f", batch_size={setting.batch_size}"
    if horizon:
        advice = "  # Then collector.collect(policy, in_workers=True)" * setting.in_workers
        return f"collector = shmvec.RolloutCollector({env_fns}, {horizon}, {options}){advice}"
    if kind == EMBODIED:
        return f"driver = shmvec.Driver({env_fns}, options=dict({options}))"
    if setting.lockstep:
        return f"envs = shmvec.{class_name(kind)}({env_fns}, {options})"
    return f"pool = shmvec.Pool({env_fns}, {options})"


def _env_fns(envs: NamedEnvs, count: int, wrapped: bool) -> str:
    call = envs.call
    value, _, source, spec = call.found
    if envs.listed:
        listed = _call(call) if callable(value) else source
        if envs.limit is None:  # Batched, so all are the same.
            return f"[{listed}[0]] * {count}"
        listed += f"[:{count}]" * (count < envs.limit)
        return f"[lambda make=make: wrap(make()) for make in {listed}]" if wrapped else listed
    if isinstance(value, BlockFactory):
        settings = f".configured({', '.join(keywords_source(call.kwargs))})" * bool(call.kwargs)
        return f"[{source}{settings}] * {count}"
    if wrapped:
        return f"[lambda: wrap({_call(call)})] * {count}"
    return f"[lambda: {_call(call)}] * {count}" if spec or call.kwargs else f"[{source}] * {count}"


def _call(call: Call, *args: str) -> str:
    _, _, source, spec = call.found
    function, args = ("gymnasium.make", (source, *args)) if spec else (source, args)
    return f"{function}({', '.join([*args, *keywords_source(call.kwargs)])})"

"""What a worker does for an episode. Each takes the environment's module and JSON, and gives JSON."""

import contextlib
import functools
import json
import os
import types
from collections.abc import Iterator
from typing import Any

from k3train.agents.episode import Episode
from k3train.agents.harness.assembly import VARIED, assemble, read_harness
from k3train.agents.sandbox.base import Backend, LimitExceeded, Limits, SandboxUnavailable
from k3train.agents.sandbox.bubblewrap import Bubblewrap
from k3train.agents.world import World, world_of
from k3train.errors import InputError

VERSION = 1
Json = dict[str, Any]


class Refused(Exception):
    """Its message is all that the user needs."""

    stops_the_run = True


def _backend(name: str, limits: Limits, module: types.ModuleType) -> Backend:
    if name == Bubblewrap.name:
        return Bubblewrap(limits, hidden=[os.path.dirname(str(module.__file__))])
    try:
        from k3train.agents.sandbox.e2b import E2b

        return E2b(limits)
    except InputError as error:
        raise SandboxUnavailable(str(error)) from error


def _made(module: types.ModuleType, problem: Json, state: Json) -> World:
    if state["version"] != VERSION:
        raise Refused(f"An episode has version {state['version']}; this k3train reads {VERSION}.")
    kind = world_of(module)
    backend = functools.partial(_backend, state["backend"], kind.limits, module)
    return kind(problem, state["world"], backend, state["sandbox"])


@contextlib.contextmanager
def _world(module: types.ModuleType, problem: Json, state: Json) -> Iterator[World]:
    """Its sandbox is paused afterwards; or after a failure, closed."""
    world = _made(module, problem, state)
    try:
        yield world
    except BaseException:
        state["sandbox"] = None
        if world.opened or world.saved:
            with contextlib.suppress(SandboxUnavailable):
                world.sandbox.close()
        raise
    state["world"], state["sandbox"] = world.state, world.opened.pause() if world.opened else world.saved


def harnesses(module: types.ModuleType, names: list[str]) -> Json:
    try:
        return {name: read_harness(name) for name in names or VARIED}
    except InputError as error:
        raise Refused(str(error)) from error


def begin(module: types.ModuleType, problem: Json, harness: list[Json], backend: str) -> Json:
    state: Json = {"version": VERSION, "harness": harness, "backend": backend, "world": {}, "sandbox": None}
    with _world(module, problem, state) as world:
        (episode := Episode(world, assemble(harness))).begin()
        turn, state["episode"] = episode.turn(), episode.to_json()
    return {"state": state, "turn": turn, "status": "running"}


def advance(module: types.ModuleType, problem: Json, state: Json, reply: Json) -> Json:
    """The status is `running`, `answered`, or `stopped` at a limit of the sandbox."""
    try:
        with _world(module, problem, state) as world:
            episode = Episode(world, assemble(state["harness"]), state["episode"])
            turn = episode.turn() if episode.advance(reply) else None
            state["episode"] = episode.to_json()
    except LimitExceeded as error:
        return {"state": state, "status": "stopped", "cause": str(error)}
    return {
        "state": state,
        "turn": turn,
        "status": "running" if turn else "answered",
        "results": episode.results,
        "used": episode.used,
    }


@contextlib.contextmanager
def _forked(module: types.ModuleType, problem: Json, state: Json, answer: str) -> Iterator[World]:
    """A copy of a finished episode's world. Nothing that is done to it reaches the original."""
    fork = None
    with _world(module, problem, state) as world:
        if world.saved:
            fork = world.sandbox.fork()
    copy = _made(module, problem, state | {"world": json.loads(json.dumps(state["world"])), "sandbox": None})
    copy.opened, copy.answer = fork, answer
    try:
        yield copy
    finally:
        if copy.opened:
            copy.opened.close()


def close(module: types.ModuleType, problem: Json, state: Json) -> None:
    if state["sandbox"]:
        _made(module, problem, state).sandbox.close()


def finish(module: types.ModuleType, problem: Json, state: Json, answer: str | None) -> float:
    """Scores any answer, on a fork; and closes the sandbox."""
    try:
        if answer is None:
            return 0.0
        with _forked(module, problem, state, answer) as world:
            return world.score(answer)
    except LimitExceeded:
        return 0.0
    finally:
        close(module, problem, state)


def judge(module: types.ModuleType, problem: Json, a: list[Any], b: list[Any]) -> list[Any]:
    """From the state and the answer of each, the verdict on their forks and then their states."""
    with _forked(module, problem, *a) as first, _forked(module, problem, *b) as second:
        return [module.judge(problem, first.judged(), second.judged()), a[0], b[0]]


def hold(module: types.ModuleType, problem: Json, state: Json) -> list[Json]:
    """The state to go on from; and one with a checkpoint of the sandbox, which a run can be resumed from."""
    with _world(module, problem, state) as world:
        checkpoint = world.sandbox.checkpoint()
    return [state, state | {"sandbox": checkpoint}]


def solve(module: types.ModuleType, problem: Json, state: Json, results: list[Any]) -> Json:
    """The solver's next reply, from the results of its calls so far."""
    world = world_of(module)(problem, {}, _no_sandbox, None)
    episode = Episode(world, assemble(state["harness"]), state["episode"])
    reply: Json = {"role": "assistant", "reasoning_content": "", "content": "", "tool_calls": []}
    solution, made = world.solve(), []
    try:
        for result in (None, *results):
            made.append(solution.send(result))
    except StopIteration as end:
        if not isinstance(end.value, str | None):
            raise TypeError(f"solve must return its answer as a string, not {end.value!r:.40}") from None
        reply["content"] = end.value or ""
    if not episode.agent.has_tools:
        names = ", ".join(name for name, _ in made[: len(results)])
        return reply | {"content": f"So far I have called {names}."}
    if len(made) > len(results):
        name, arguments = episode.interface.encode(*made[-1])
        reply["tool_calls"] = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return reply


def _no_sandbox() -> Backend:
    raise RuntimeError("a solver acts only through tools")

"""What a worker does for an episode. Each takes the environment's module and JSON, and gives JSON."""

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from typing import Any

from k3train.agents.episode import Episode
from k3train.agents.harness.assembly import assemble
from k3train.agents.sandbox.base import Backend, LimitExceeded, Limits, SandboxUnavailable
from k3train.agents.sandbox.bubblewrap import Bubblewrap
from k3train.agents.world import World, world_of
from k3train.errors import InputError

VERSION = 1
Json = dict[str, Any]


def _backend(name: str, limits: Limits, module: types.ModuleType) -> Backend:
    if name == Bubblewrap.name:
        return Bubblewrap(limits, hidden=[os.path.dirname(str(module.__file__))])
    try:
        from k3train.agents.sandbox.e2b import E2b

        return E2b(limits)
    except InputError as error:
        raise SandboxUnavailable(str(error)) from error


@contextlib.contextmanager
def _world(module: types.ModuleType, problem: Json, state: Json) -> Iterator[World]:
    """Its sandbox is paused afterwards; or after a failure, closed."""
    kind = world_of(module)
    backend = functools.partial(_backend, state["backend"], kind.limits, module)
    world = kind(problem, state["world"], backend, state["sandbox"])
    try:
        yield world
    except BaseException:
        state["sandbox"] = None
        if world.opened or world.saved:
            with contextlib.suppress(SandboxUnavailable):
                world.sandbox.close()
        raise
    state["world"], state["sandbox"] = world.state, world.opened.pause() if world.opened else world.saved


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
    }


def finish(module: types.ModuleType, problem: Json, state: Json, answer: str | None) -> float:
    """Scores any answer, on a fork; and closes the sandbox."""
    with _world(module, problem, state) as world, contextlib.ExitStack() as sandboxes:
        if world.saved:
            world.opened = sandboxes.enter_context(world.sandbox)
            if answer is not None:
                world.opened = world.opened.fork()
                sandboxes.callback(world.opened.close)
        is_first_use = not world.opened
        try:
            return 0.0 if answer is None else world.score(answer)
        except LimitExceeded:
            return 0.0
        finally:
            if is_first_use and world.opened:
                world.opened.close()
            world.opened = world.saved = None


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
        reply["content"] = end.value
    if not episode.agent.has_tools:
        names = ", ".join(name for name, _ in made[: len(results)])
        return reply | {"content": f"So far I have called {names}."}
    if len(made) > len(results):
        name, arguments = episode.interface.encode(*made[-1])
        reply["tool_calls"] = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return reply


def _no_sandbox() -> Backend:
    raise RuntimeError("a solver acts only through tools")

"""What happens between a model's replies: a plain environment's tools, or a step of an episode."""

from collections.abc import Sequence
from typing import Any

from k3train.chat import xtml
from k3train.config.posttrain import RlConfig
from k3train.objectives.rl.calls import Calls
from k3train.objectives.rl.rollouts import Context, Group, Rollout
from k3train.objectives.rl.tasks import Shown
from k3train.objectives.rl.workers import Call, Result


class Turns:
    """A rollout's contexts must together fit `seq_len`."""

    def __init__(self, cfg: RlConfig, seq_len: int, calls: Calls) -> None:
        self._cfg, self._seq_len, self._calls = cfg, seq_len, calls

    def _is_last(self, group: Group, rollout: Rollout) -> bool:
        return rollout.turns >= (group.task.environment.max_turns or self._cfg.max_turns)

    def calls_for(self, group: Group, rollout: Rollout) -> list[Call]:
        """Those that begin it, or follow its last reply. With none, it has ended or can go on at once."""
        if group.harness and not rollout.contexts:
            return [group.call("episode.begin", group.task.harnesses[group.harness], self._cfg.sandbox)]
        if group.harness:
            return [group.call("episode.advance", rollout.episode, rollout.replies[-1])]
        if not rollout.contexts:
            self._show(rollout, 0, group.prompt)
            return []
        wanted = [call["function"] for call in rollout.replies[-1]["tool_calls"]]
        declared = [tool.get("function", tool).get("name") for tool in group.task.environment.tools]
        if not wanted:
            rollout.status = "answered"
        elif any(function["name"] not in declared for function in wanted):
            rollout.status = "malformed"
        elif self._is_last(group, rollout):
            rollout.status = "unfinished"
        else:
            return [group.call("run_tool", rollout.replies, x["name"], x["arguments"]) for x in wanted]
        return []

    def take(self, group: Group, rollout: Rollout, results: Sequence[Result]) -> None:
        """The results of `calls_for`."""
        if any(result.error for result in results):
            rollout.status, rollout.episode = "failed", None  # The worker has closed its sandbox.
            return
        try:
            if group.harness:
                self._take_step(group, rollout, results[0].value)
                return
            names = (call["function"]["name"] for call in rollout.replies[-1]["tool_calls"])
            messages = [
                {"role": "tool", "name": name, "content": result.value}
                for name, result in zip(names, results, strict=True)
            ]
            self._show(rollout, 0, group.task.shown(messages))
            rollout.replies = rollout.replies + messages
        except xtml.Malformed as error:  # Such as a character that the tokenizer would drop.
            self._fail(rollout, f"A tool's result cannot be shown to the model: {error}")

    def _take_step(self, group: Group, rollout: Rollout, step: dict[str, Any]) -> None:
        rollout.episode, rollout.status = step["state"], step["status"]
        if rollout.status == "running" and self._is_last(group, rollout):
            rollout.status = "unfinished"
        if rollout.status != "running":
            return
        shown = group.task.shown(step["turn"]["messages"], step["turn"].get("tools"))
        if not rollout.contexts and len(shown.ids) >= self._seq_len:
            self._fail(
                rollout,
                f"Under the harness {group.harness}, a prompt has {len(shown.ids):,} tokens, which leave no "
                f"room in a row of {self._seq_len:,}.",
            )
        else:
            self._show(rollout, step["turn"]["context"], shown)

    def _fail(self, rollout: Rollout, error: str) -> None:
        rollout.status = "failed"
        self._calls.count_failure(error)

    def _show(self, rollout: Rollout, context: int, shown: Shown) -> None:
        if rollout.size + len(shown.ids) >= self._seq_len:
            rollout.status = "unfinished"
            return
        rollout.contexts += [Context()] * (context == len(rollout.contexts))
        rollout.at = context
        rollout.contexts[context].show(shown)

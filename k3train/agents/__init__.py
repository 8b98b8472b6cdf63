"""What an environment with state, or a module of a harness, is written with."""

from k3train.agents.harness.base import Interface, Module
from k3train.agents.sandbox.base import Backend, LimitExceeded, Limits, Sandbox
from k3train.agents.sandbox.bubblewrap import Bubblewrap
from k3train.agents.tools import Picture, Tool, ToolError, tool
from k3train.agents.world import Workspace, World

__all__ = [
    "Backend",
    "Bubblewrap",
    "Interface",
    "LimitExceeded",
    "Limits",
    "Module",
    "Picture",
    "Sandbox",
    "Tool",
    "ToolError",
    "Workspace",
    "World",
    "tool",
]

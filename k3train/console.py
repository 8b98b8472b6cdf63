"""Logs, tables and progress bars share one console, on standard error."""

import logging

from rich.console import Console

# Markup and emoji codes are off because messages quote users' paths and text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)
log = logging.getLogger("k3train")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.print(self.format(record), style=style, soft_wrap=True)


def show_logs() -> None:
    """Prints the package's log above any live progress bar, unless the program has its own handler."""
    if not log.handlers:
        log.addHandler(_ConsoleHandler())
        log.setLevel(logging.INFO)
        log.propagate = False

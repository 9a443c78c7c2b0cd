"""What a running stage tells the user: a bar on a terminal, a few quiet lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Update:
    done: int
    total: int
    metrics: dict[str, float] = field(default_factory=dict)
    """Points of the stage's curves."""
    step: int | None = None
    """Where on the curves, if not at `done`."""
    milestone: bool = False
    """Worth a line of its own, as the end of an epoch is."""


Report = Callable[[Update], None]


def ignore(update: Update) -> None:
    """A `Report` for work that nobody watches."""


def say(line: str) -> None:
    # In one write, since two stages may speak at once.
    print(f"{line}\n", end="", file=sys.stderr, flush=True)


@contextmanager
def show_progress(title: str) -> Iterator[Report]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    # A terminal has room for one live display, so a stage that runs beside another writes lines.
    on_terminal = console.is_terminal and threading.current_thread() is threading.main_thread()
    last_line = time.monotonic()
    if not on_terminal:
        say(f"{title}: started")

    with Progress(*columns, console=console, transient=True, disable=not on_terminal, refresh_per_second=2) as bars:
        bar = bars.add_task(title, total=None)

        def report(update: Update) -> None:
            nonlocal last_line
            bars.update(bar, completed=update.done, total=update.total)
            overdue = not on_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
            if update.milestone or overdue:
                figures = "".join(f", {name} {value:.4g}" for name, value in update.metrics.items())
                say(f"{title}: {update.done:,} of {update.total:,}{figures}")
                last_line = time.monotonic()

        yield report

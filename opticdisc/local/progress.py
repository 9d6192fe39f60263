"""A progress bar in the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances a bar. The bar is drawn only if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda increment: None
        return
    # Imported here for the start-up time of a command with no terminal.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=total)
        count = 0

        def advance_bar(increment: int) -> None:
            nonlocal count
            count += increment
            bar.update(task, completed=max(0, min(count, total or count)))

        yield advance_bar

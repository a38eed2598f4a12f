"""What commands print. Users' text is never read as markup."""

from rich.console import Console, RenderableType
from rich.progress import Progress, TextColumn


def _console(stderr: bool = False) -> Console:
    console = Console(markup=False, highlight=False, emoji=False, stderr=stderr)
    if not console.is_terminal:
        console.width = 160
    return console


def show(content: RenderableType) -> None:
    """Print a paragraph. Text is not wrapped, so that commands in it can be copied."""
    _console().print(content, soft_wrap=isinstance(content, str))
    print(flush=True)


def progress_bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        *Progress.get_default_columns()[1:],
        console=_console(stderr=True),
        transient=True,
    )

"""What commands print. Users' text is never read as markup."""

from rich.console import Console, RenderableType
from rich.progress import Progress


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
    return Progress(console=_console(stderr=True), transient=True)

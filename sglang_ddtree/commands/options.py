"""Types of command-line values that several commands take."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def numbers(text: str) -> tuple[int, ...]:
    """Whole numbers with commas or spaces between them, in brackets or not; `none` is no number."""
    words = text.strip("[] ").replace(",", " ").split()
    return () if words == ["none"] else tuple(map(int, words))


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """`cli` fills this with all that follows `--`."""
    parser.epilog = "After --, give the flags with which you start SGLang today, MTP's included."
    parser.set_defaults(server_flags=[])

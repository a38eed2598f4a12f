"""Run-time hooks into SGLang: one concern a file, each naming the change that would retire it."""


def install() -> None:
    """The `sglang.srt.plugins` entry point; it runs in every process, whatever the algorithm.

    On a GPU server it adds only a flag and an algorithm's name. Hooks that change behaviour go in
    once DDTREE is chosen.
    """
    from ddtree_patches import algorithm, cpu, flags

    flags.install()
    algorithm.install()
    cpu.install()

"""The optional mypy plugin: `plugins = ["shaped.mypy"]`.

It has no shape rules of its own. It reads what is known of a call's arguments (`reading`), runs the
real op on tensors that have no memory (`rehearsal`), and weighs the outcome against the op's
signatures (`judging`).
"""

from mypy.plugin import Plugin

from shaped.mypy.hooks import ShapedPlugin

__all__ = ["plugin"]


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy looks for."""
    return ShapedPlugin

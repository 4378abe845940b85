"""The part of `Module` that concerns files."""

import os
from pathlib import Path
from typing import Self

from shaped.nn import tree
from shaped.nn.parameter import Variable
from shaped.nn.weights import files, fitting
from shaped.nn.weights.entries import of_model
from shaped.nn.weights.naming import Names, Rename
from shaped.result import Result, attempt


class Persistent(tree.Branch):
    """A tree of variables, which files address by path."""

    __slots__ = ()

    def save(self, path: str | os.PathLike[str], /) -> None:
        """Write the parameters and buffers to a `.safetensors` or `.npz` file.

        An old file stays whole until the new one is. A tied parameter is written once.
        """
        variables = tree.distinct(tree.contents(self).variables, Variable)
        files.write(Path(path), Path(path).suffix.lower(), variables)

    def load(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        rename: Rename | None = None,
        transpose: Names = (),
        ignore: Names = (),
    ) -> Self:
        """Read the parameters and buffers from a file, an index of shards, or a folder with one.

        Each keeps its dtype, device and dim names. One `CheckpointError` lists all entries that
        are missing, extra or of the wrong shape, and nothing has changed then.

        `rename` turns the file's names into paths: a function, or dotted parts to replace, as in
        `{"transformer.h": "blocks"}`. `transpose` swaps the last two axes of some entries.
        `ignore` leaves entries unread, and variables as they are. Both take patterns such as
        `"*.attn.bias"`, or a predicate, and match either a name in the file or its path.
        """
        variables, problems = tree.contents(self).variables, fitting.Problems()
        with files.reading(Path(path)) as contents:
            entries = of_model(contents.entries)
            found = fitting.match(
                entries, variables, problems, rename=rename, transpose=transpose, ignore=ignore
            )
            problems.check(f"it does not fit this {type(self).__name__}, which is unchanged.")
            staged = fitting.stage(found)
        fitting.commit(staged)
        return self

    def try_load(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        rename: Rename | None = None,
        transpose: Names = (),
        ignore: Names = (),
    ) -> Result[Self]:
        """`load`, returning a device failure as an `Err`. Nothing has changed then."""
        return attempt(self.load, path, rename=rename, transpose=transpose, ignore=ignore)

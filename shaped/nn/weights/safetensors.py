"""The safetensors format: the length of a JSON header, that header, and the arrays back to back.

The `safetensors` package reads a whole array even for a slice of it, and writes only arrays that
are all on the host at once. Both cost too much memory where one array is half of the model.
"""

import functools
import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import numpy as np

from shaped.dtypes import bf16
from shaped.errors import CheckpointError
from shaped.nn.weights.entries import Contents, Entry, Stored, brief, is_shape, streamed

MAX_JSON_BYTES = 16 << 20
"""Room for over 100,000 entries."""

_METADATA = "__metadata__"
_TYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip
_CODES = {name: code for code, name in _TYPES.items()}


def starts(head: bytes) -> bool:
    """Whether a file's first bytes are a length and a JSON object, which may follow padding."""
    return head[8:9] == b"{" or (head[4:8] == bytes(4) and head[8:9].isspace())


def read(file: IO[bytes]) -> Contents:
    """The header, once all that it claims has been checked against the size of the file."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > size - 8:
        raise CheckpointError(
            f"it is truncated or damaged: its header claims {length:,} bytes, of {size:,} in all"
        )
    header = parse("its header", file, length, "utf-8")
    if (metadata := header.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise CheckpointError("its metadata is not a table of strings")

    described = {name: _entry(name, fields, file, 8 + length) for name, fields in header.items()}
    end = 0
    for (start, stop), name in sorted((span, name) for name, (_, span) in described.items()):
        if start != end:
            raise CheckpointError(f"{brief(name)} overlaps another entry, or follows a gap")
        end = stop
    if (expected := 8 + length + end) != size:
        verdict = "truncated" if size < expected else "damaged"
        raise CheckpointError(
            f"it is {verdict}: it has {size:,} bytes, and its header describes {expected:,}"
        )
    return Contents({name: entry for name, (entry, _) in described.items()}, metadata)


def parse(what: str, file: IO[bytes], length: int, encoding: str | None = None) -> dict[str, Any]:
    """The JSON object in the next `length` bytes, by default in any of JSON's encodings."""
    if length > MAX_JSON_BYTES:
        raise CheckpointError(f"{what} has {length:,} bytes, over the limit of {MAX_JSON_BYTES:,}")
    try:
        raw = file.read(length)
        text = raw.decode(encoding) if encoding else raw
        table = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(table, dict):
        raise CheckpointError(f"{what} is not a JSON object")
    return table


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise CheckpointError(f"it lists {brief(name)} more than once")
    return table


def _entry(name: str, fields: object, file: IO[bytes], base: int) -> tuple[Entry, tuple[int, int]]:
    match fields:
        case {"dtype": str(code), "shape": shape, "data_offsets": [start, stop]} if (
            is_shape(shape) and is_shape((start, stop)) and start <= stop
        ):
            dtype = None
            if code in _TYPES:
                dtype = np.dtype(bf16.type if code == "BF16" else _TYPES[code])
                if math.prod(shape) * dtype.itemsize != stop - start:
                    raise CheckpointError(
                        f"{brief(name)} has {stop - start:,} bytes, which is wrong for {code} of "
                        f"shape {brief(tuple(shape))}"
                    )
            chunks = streamed(functools.partial(_at, file, base + start), dtype)
            return Entry(tuple(shape), dtype, _TYPES.get(code, code), chunks), (start, stop)
    raise CheckpointError(f"its header gives {brief(name)} no valid dtype, shape and data_offsets")


def _at(file: IO[bytes], position: int) -> AbstractContextManager[IO[bytes]]:
    file.seek(position)
    return nullcontext(file)


def write(file: IO[bytes], arrays: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """Wide types go first, so that every array is aligned for readers that map the file."""
    if _METADATA in arrays:
        raise CheckpointError(f"safetensors reserves the name {_METADATA}")
    ordered = sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, (shape, dtype, _) in ordered:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON_BYTES:
        raise CheckpointError(f"its header would be over the limit of {MAX_JSON_BYTES:,} bytes")
    file.write(len(text).to_bytes(8, "little") + text)
    for _, stored in ordered:
        file.write(stored.fetch().reshape(-1).view(np.uint8).data)

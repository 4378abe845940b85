"""The `jit` decorator, and its cache of recordings."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from shaped.nn import Module, mode
from shaped.replay import trees
from shaped.replay.capture import captured
from shaped.replay.explain import explained
from shaped.replay.recording import Recording
from shaped.replay.verify import verified
from shaped.tensor.observing import active as observers
from shaped.tensor.observing import is_observed
from shaped.tensor.value import Value

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
M = TypeVar("M", bound=Module)

_MAX_RECORDINGS = 64
_QUIET_RECORDINGS = 8


class RecordingWarning(UserWarning):
    """A jitted function gains nothing: it is recorded again and again, or cannot be replayed."""


class _Cache:
    """Recordings by signature, of which the least recently used goes first.

    A signature whose call could not be replayed has the reason instead. It gets a second chance,
    since a first call often sets things up, and from then on it runs eagerly.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, Recording | tuple[str, int]] = {}
        self.latest: Hashable = None
        self.recorded = 0
        self.lock = threading.Lock()

    def touch(self, key: Hashable, entry: Recording | tuple[str, int]) -> None:
        with self.lock:
            self.entries.pop(key, None)
            self.entries[key], self.latest = entry, key
            if len(self.entries) > _MAX_RECORDINGS:
                del self.entries[next(iter(self.entries))]

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """A copy of a model starts with no recordings."""
        return type(self), ()


class BoundJitted(Protocol[P, R_co]):
    """A jitted method of one instance. It is no descriptor, so a checker never binds it twice."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def explain(self) -> str: ...


class Jitted(Generic[P, R]):
    """A function that is recorded once for each signature, and replayed from then on."""

    def __init__(self, function: Callable[P, R], verify: bool) -> None:
        self._function, self._verify, self._cache = function, verify, _Cache()
        self._name = getattr(function, "__qualname__", type(function).__name__)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call(self._cache, args, kwargs)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None, /
    ) -> BoundJitted[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> BoundJitted[..., R]:
        return self if instance is None else _Method(self, instance)

    def explain(self) -> str:
        """A table of the latest signature's kernels, what each has fused, and their times."""
        entry = self._cache.entries.get(self._cache.latest)
        if entry is None:
            return f"{self._name} has not been called yet."
        return explained(entry) if isinstance(entry, Recording) else self._eagerly(entry[0])

    def _call(self, cache: _Cache, args: Any, kwargs: Any) -> Any:
        if (
            observers and is_observed()
        ):  # The caller is being recorded, and this becomes part of it.
            return self._function(*args, **kwargs)
        tensors: list[Value] = []
        parts = [trees.signature(x, tensors) for x in args]
        for name, x in kwargs.items():
            parts.append((name, trees.signature(x, tensors)))
        key = mode.current.traced, mode.current.stochastic, len(args), *parts
        entry = cache.entries.get(key)

        if isinstance(entry, Recording) and entry.is_valid():
            if key != cache.latest:
                cache.touch(key, entry)
            if self._verify:
                return verified(entry, tensors, lambda: self._function(*args, **kwargs))
            return entry.replay(tensors)
        failures = entry[1] if isinstance(entry, tuple) else 0
        if failures > 1:
            return self._function(*args, **kwargs)

        cache.recorded += 1
        if cache.recorded == _QUIET_RECORDINGS + 1:
            _warn(
                f"{self._name} has been recorded {cache.recorded} times, since "
                f"{self._changed(key, cache.latest, list(kwargs))} keeps changing. Pass a number "
                "that changes as a tensor, and pad a size that changes."
            )
        result, recording = captured(self._function, args, kwargs)
        cache.touch(
            key, recording if isinstance(recording, Recording) else (recording, failures + 1)
        )
        if isinstance(recording, str) and failures:
            _warn(self._eagerly(recording))
        return result

    def _eagerly(self, reason: str) -> str:
        return f"{self._name} runs eagerly, since {reason}."

    def _changed(self, new: Any, old: Any, keywords: list[str]) -> str:
        """What differs between two signatures, in words."""
        try:
            positional = list(inspect.signature(self._function).parameters)[: new[2]]
        except ValueError:
            positional = []
        positional += [f"#{position}" for position in range(len(positional), new[2])]
        names = [f"its argument {name}" for name in (*positional, *keywords)]
        parts = zip(
            ("the training mode",) * 2 + ("its number of arguments", *names),
            new,
            old or new,
            strict=False,
        )
        different = dict.fromkeys(name for name, a, b in parts if a != b)
        return " and ".join(different) or "a model's wiring, device, dtype or frozen state"


def _warn(message: str) -> None:
    warnings.warn(message, RecordingWarning, stacklevel=4)


class _Method(Jitted[..., R]):
    """A jitted method of one instance. Its recordings are kept on the instance, and go with it."""

    def __init__(self, jitted: Jitted[..., R], instance: object) -> None:
        self._jitted, self.__self__, self._name = jitted, instance, jitted._name
        attributes, name = getattr(instance, "__dict__", None), f"_recordings_of_{jitted._name}"
        if attributes is None:
            self._cache = jitted._cache
        else:
            self._cache = attributes.get(name) or attributes.setdefault(name, _Cache())

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        return self._jitted._call(self._cache, (self.__self__, *args), kwargs)  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None, /) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, str]]:
        return getattr, (self.__self__, self.__wrapped__.__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property
    def __wrapped__(self) -> Callable[..., R]:
        return self._jitted._function.__get__(self.__self__)  # type: ignore[no-any-return]


class _JittedModule(Module):
    """A module with its `forward` jitted. It has the same variables, under the same paths."""

    def __init__(self, module: Module, verify: bool) -> None:
        self._module, self._verify = module, verify

    @functools.cached_property
    def _jitted(self) -> Jitted[..., Any]:
        return Jitted(self._module.forward, self._verify)  # type: ignore[attr-defined]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_stochastic:
            return self._jitted(*args, **kwargs)
        with mode.Training((), [self._module], stochastic=True):
            return self._jitted(*args, **kwargs)

    def explain(self) -> str:
        return self._jitted.explain()

    def _children(self) -> Iterable[tuple[object, object]]:
        return self._module._children()

    def _ports(self) -> Any:
        return self._module._ports()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: object) -> None:
        own = name in ("_module", "_verify")
        object.__setattr__(self, name, value) if own else setattr(self._module, name, value)

    def __reduce__(self) -> tuple[type[Self], tuple[Module, bool]]:
        return type(self), (self._module, self._verify)


@overload
def jit(module: M, /, *, verify: bool = False) -> M: ...  # type: ignore[overload-overlap]
@overload
def jit(function: Callable[P, R], /, *, verify: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, verify: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, *, verify: bool = False) -> Any:
    """Record a function, a method or a module's `forward`, and replay it as fused kernels.

    The first call for each signature runs eagerly. Later ones run none of the function's Python:
    they read parameters, buffers, optimizers and the random state afresh, and all other Python
    values as they were. `verify` also runs the function each time, and raises if the two differ.
    """
    if function is None:
        return functools.partial(jit, verify=verify)
    if isinstance(function, Module):
        return _JittedModule(function, verify)
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"jit: takes a function, a method or a module, not {function!r}")
    return Jitted(function, verify)

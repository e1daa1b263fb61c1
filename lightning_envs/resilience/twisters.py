"""Tell that a Mersenne Twister is as it was. Reading one takes 0.1 ms, and most batches leave them alone.

Python's and numpy's keep their whole state inside their objects, so equal memory means an equal state. That is tried
once on a generator of our own; where it does not hold, there is no mark, and the state is read each time.
"""

import ctypes
import functools
import random
from collections.abc import Callable, Hashable
from typing import Any

# The count of references changes by itself.
_HEADER = object.__basicsize__


def mark_of(module: Any) -> Hashable | None:
    """For `random` or `numpy.random`: a value that changes whenever the state of the module's generator does."""
    if module is random:
        generator = getattr(random.getstate, "__self__", None)
        is_usual = type(generator) is random.Random and _tells(_mark_pythons, random.Random, "gauss")
        return _mark_pythons(generator) if is_usual else None
    generator = getattr(module.get_state, "__self__", None)
    classes = type(generator), type(getattr(generator, "_bit_generator", None))
    is_usual = classes == (module.RandomState, module.MT19937) and _tells(_mark_numpys, module.RandomState, "normal")
    return _mark_numpys(generator) if is_usual else None


def _mark_pythons(generator: Any) -> Hashable:
    return _memory(generator), generator.gauss_next


def _mark_numpys(generator: Any) -> Hashable:
    return _memory(generator), _memory(generator._bit_generator)


def _memory(thing: object) -> bytes:
    return ctypes.string_at(id(thing) + _HEADER, type(thing).__basicsize__ - _HEADER)


@functools.cache
def _tells(mark: Callable[[Any], Hashable], make: Callable[[int], Any], normal: str) -> bool:
    """Change each part alone: the words, the position, and the second of a pair of normal numbers."""
    generator = make(0)
    draw_normal = functools.partial(getattr(generator, normal), 0, 1)
    marks = [mark(generator)]
    for change in (lambda: generator.seed(1), generator.random, generator.random, draw_normal, draw_normal):
        change()
        marks.append(mark(generator))
    return len(set(marks)) == len(marks)

"""Whether a script is still in the loop that calls `should_stop`. What it does after that is not watched."""

import ast
import functools
import linecache
import traceback
from itertools import islice
from types import CodeType, FrameType

from lightning_envs.resilience.watchdog import stacks

# Such as the loop over batches, and in its caller the loop over epochs.
_MOST_FUNCTIONS = 2


class OwnLoops:
    def __init__(self) -> None:
        # By the place of a call: the places on its stack, the innermost first.
        self._calls: dict[tuple[CodeType, int], list[tuple[CodeType, int]]] = {}

    def note_call(self, frame: FrameType) -> None:
        if (place := (frame.f_code, frame.f_lasti)) not in self._calls:
            self._calls[place] = [(each.f_code, line) for each, line in traceback.walk_stack(frame)]

    def is_running(self) -> bool:
        """Without the source, the answer is yes."""
        loops: list[tuple[CodeType, range]] = []
        for places in list(self._calls.values()):
            found = ((code, lines) for code, line in places if (lines := _outermost_loop(code, line)))
            loops += islice(found, _MOST_FUNCTIONS)
        now = [(frame.f_code, line) for frame, line in stacks.main_frames()]
        return not loops or any(code is looping and line in lines for code, line in now for looping, lines in loops)


@functools.cache
def _outermost_loop(code: CodeType, line: int) -> range:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:
        return range(0)
    spans = (range(each.lineno, (each.end_lineno or 0) + 1) for each in nodes if isinstance(each, ast.For | ast.While))
    return next((span for span in spans if line in span and span.start >= code.co_firstlineno), range(0))

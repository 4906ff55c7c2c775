"""Stop the library at a chosen line, as Ctrl-C or a switch of threads would."""

import sys
from pathlib import Path

import torch

import gpytorch_metric as gm

PACKAGE = str(Path(gm.__file__).parent)


def run_until(action, stop=None, event=None):
    """Run `action`, with `event()` before the library's line number `stop`. Gives the number of lines."""
    lines = [0]

    def trace(frame, kind, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        lines[0] += kind == "line"
        if kind == "line" and lines[0] == stop:
            event()
        return trace

    outer, tracking = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(outer)
        torch.set_grad_enabled(tracking)
    return lines[0]


def stops(action, count):
    """About `count` lines over the whole of `action`, and all of its last ones, where it commits."""
    total = run_until(action)
    return sorted({*range(1, total, max(total // count, 1)), *range(max(total - 12, 1), total + 1)})


def press_ctrl_c():
    raise KeyboardInterrupt

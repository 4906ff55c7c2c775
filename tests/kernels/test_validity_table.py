import inspect

import gpytorch_metric as gm

from ..processes import ROOT
from .validity_table import PAGE, TABLE, spaces, table


def test_the_manual_shows_what_the_code_does():
    shown = TABLE.search(PAGE.read_text(encoding="utf-8")).group()
    assert shown == table(), "Run python -m tests.kernels.validity_table."


def test_every_space_has_a_row():
    exported = {kind for name in gm.spaces.__all__ if inspect.isclass(kind := getattr(gm, name))}
    assert exported - {type(space) for space in spaces().values()} == {gm.Space}


def test_every_kernel_and_profile_is_described():
    page = (ROOT / "docs" / "kernels.md").read_text(encoding="utf-8")
    assert [name for name in (*gm.profiles.__all__, *gm.kernels.__all__) if f"`{name}" not in page] == []

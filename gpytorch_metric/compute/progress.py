"""Progress bars for work that may take seconds."""

from tqdm.auto import tqdm

_DELAY_SECONDS = 2.0


def progress_bar(description: str, total: int | None = None, *, at_once: bool = False) -> tqdm:
    """A bar that appears only if the work lasts, and goes when it ends. ``TQDM_DISABLE=1`` hides it.

    :param at_once: For work that is known to be long, and that takes no steps at which a bar could appear.
    """
    return tqdm(desc=description, total=total, delay=0 if at_once else _DELAY_SECONDS, leave=False)


def optional_bar(shown: bool, description: str, unit: str, total: int | None = None) -> tqdm:
    """A ``progress_bar`` that counts in ``unit``; or, unless it is ``shown``, one that never appears."""
    if not shown:
        return tqdm(disable=True)
    bar = progress_bar(description, total)
    bar.unit = f" {unit}"
    return bar

"""The progress bars of fits and predictions, which have a ``progress`` option."""

from tqdm.auto import tqdm

from ..compute.progress import progress_bar


def optional_bar(shown: bool, description: str, unit: str, total: int | None = None) -> tqdm:
    """A ``progress_bar`` that counts in ``unit``; or, unless it is ``shown``, one that never appears."""
    if not shown:
        return tqdm(disable=True)
    bar = progress_bar(description, total)
    bar.unit = f" {unit}"
    return bar

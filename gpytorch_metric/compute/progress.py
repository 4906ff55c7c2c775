"""Progress bars for work that may take seconds."""

from tqdm.auto import tqdm

_DELAY_SECONDS = 2.0


def progress_bar(description: str, total: int | None = None) -> tqdm:
    """A bar that appears only if the work lasts, and goes when it ends. ``TQDM_DISABLE=1`` hides it."""
    return tqdm(desc=description, total=total, delay=_DELAY_SECONDS, leave=False)

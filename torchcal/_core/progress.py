"""Progress bars."""

import sys

from tqdm.auto import tqdm

_DELAY = 3  # seconds: shorter work needs no bar


def progress(total: int | None, description: str, show: bool = True) -> tqdm:
    """A bar that appears once the work has taken a while, and only where a person is watching."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total,
        desc=description,
        unit="",
        unit_scale=True,
        delay=_DELAY,
        leave=False,
        disable=not (show and watched),
    )

"""How a prefill step's attention is divided, from host lengths, once for all layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from twinserve_kernels.batch import PAGE_SIZE, Span

_TILE_TOKENS = 128
WINDOW_PAGES = 1024
"""How many pages of latents MLA expands at once, which bounds its scratch memory."""

# Steps with fewer rows never use tiles, and fresh prompts with as many always do. A warm-up over
# powers of two therefore compiles both ways.
_FEWEST_TILED_ROWS = 16
# Absorbed queries and their parts then need less memory than a window.
_MOST_ABSORBED_ROWS = 1024
# Estimated times, in units of one absorbed token attending to one key.
_EXPANDED_KEY_COST = 64
_ABSORBED_ROW_COST = 256


@dataclass(frozen=True, slots=True)
class Window:
    """A range of `TileTable.pages`, and the tiles of the sequences that own them."""

    pages: range
    tiles: range


@dataclass(frozen=True, slots=True)
class TileTable:
    # [tiles, 3] for up to _TILE_TOKENS rows of one sequence: the first row, the number of rows,
    # and where the sequence begins in `pages`.
    tiles: Tensor
    longest_tile: int
    # [pages, 2] for every sequence's context in turn: a row of the sequence, and a column of the
    # page table.
    pages: Tensor
    windows: tuple[Window, ...]
    window_pages: int
    # Whether tiles pay at all, and whether they also pay for expanding MLA's latents.
    tiled: bool
    expanded: bool


def plan_tiles(spans: Sequence[Span], upload: Callable[[np.ndarray], Tensor]) -> TileTable:
    counts = np.array([span.count for span in spans])
    lengths = np.array([span.start for span in spans]) + counts
    first_rows = np.cumsum(counts) - counts
    tile_owners, tile_numbers = _enumerate_runs(-(-counts // _TILE_TOKENS))
    page_owners, page_numbers = _enumerate_runs(-(-lengths // PAGE_SIZE))
    skipped = tile_numbers * _TILE_TOKENS
    tiles = np.column_stack(
        [
            first_rows[tile_owners] + skipped,
            np.minimum(counts[tile_owners] - skipped, _TILE_TOKENS),
            np.searchsorted(page_owners, tile_owners),
        ]
    )
    pages = np.column_stack([first_rows[page_owners], page_numbers])
    table = upload(np.concatenate([tiles.ravel(), pages.ravel()], dtype=np.int32))

    windows = []
    for first in range(0, len(pages), WINDOW_PAGES):
        owners = page_owners[first : first + WINDOW_PAGES]
        tile_range = np.searchsorted(tile_owners, [owners[0], owners[-1] + 1])
        windows.append(Window(range(first, first + len(owners)), range(*tile_range)))

    rows = int(counts.sum())
    absorbed_cost = counts @ (lengths - counts / 2) + _ABSORBED_ROW_COST * rows
    cheaper_expanded = bool(_EXPANDED_KEY_COST * lengths.sum() < absorbed_cost)
    tiled = rows >= _FEWEST_TILED_ROWS
    return TileTable(
        tiles=table[: tiles.size].view(tiles.shape),
        longest_tile=int(tiles[:, 1].max()),
        pages=table[tiles.size :].view(pages.shape),
        windows=tuple(windows),
        window_pages=WINDOW_PAGES,
        tiled=tiled,
        expanded=tiled and (cheaper_expanded or rows > _MOST_ABSORBED_ROWS),
    )


def _enumerate_runs(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these sizes laid end to end, each element's run and its place in the run."""
    runs = np.repeat(np.arange(len(sizes)), sizes)
    return runs, np.arange(len(runs)) - (np.cumsum(sizes) - sizes)[runs]

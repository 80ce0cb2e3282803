"""Finds runs of adjacent decode rows whose sequences start with the same cached pages.

A run's queries attend to those pages together, which reads them once and fills a vector's lanes.
"""

from typing import NamedTuple

from numba import int64

from twinserve_kernels.batch import PAGE_SIZE
from twinserve_kernels.cpu.attention_block import BLOCK
from twinserve_kernels.cpu.kernel import Kernel, inlined
from twinserve_kernels.cpu.kv_cache import PagedCache
from twinserve_kernels.cpu.pointers import Ints, Rows


class SharedPrefixes(NamedTuple):
    run_count: Ints  # [1]
    first_rows: Ints  # [runs]
    row_counts: Ints  # [runs]
    tokens: Ints  # [runs] how many are shared, in whole blocks
    runs: Ints  # [rows] each row's run, or -1
    partials: Rows  # [runs, cached heads, STRANDS] of the shared tokens


@inlined
def _common_tokens(cache: PagedCache, first: int, second: int, most: int) -> int:
    first_pages = cache.page_table + cache.row_slots[first] * cache.page_table_stride
    second_pages = cache.page_table + cache.row_slots[second] * cache.page_table_stride
    pages, most_pages = 0, min(most, cache.positions[second]) // PAGE_SIZE
    while pages < most_pages and first_pages[pages] == second_pages[pages]:
        pages += 1
    return pages * PAGE_SIZE // BLOCK * BLOCK


@Kernel
def find_shared_prefixes(
    _task: int, cache: PagedCache, rows: int, live_rows: Ints, longest_run: int, out: SharedPrefixes
) -> None:
    rows, run, first = min(rows, live_rows[0]), 0, 0
    while first < rows:
        end, tokens = first + 1, int64(cache.positions[first])
        while end < min(rows, first + longest_run):
            common = _common_tokens(cache, first, end, tokens)
            # A row joins only if that spares more reading than it gives up.
            if common * (end - first) <= tokens * (end - first - 1):
                break
            end, tokens = end + 1, common
        is_run = end - first > 1
        for row in range(first, end):
            out.runs[row] = run if is_run else -1
        if is_run:
            out.first_rows[run], out.row_counts[run], out.tokens[run] = first, end - first, tokens
            run += 1
        first = end
    out.run_count[0] = run

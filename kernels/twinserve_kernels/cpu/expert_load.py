"""Counts the rows that each expert gets, and deals them among its copies."""

from twinserve_kernels.cpu.kernel import Kernel
from twinserve_kernels.cpu.pointers import Ints, Words


@Kernel
def count_experts(
    _task: int, ids: Ints, rows: int, live_rows: Ints, top_k: int, experts: int, counts: Words
) -> None:
    for choice in range(min(rows, live_rows[0]) * top_k):
        if 0 <= ids[choice] < experts:
            counts[ids[choice]] += 1


@Kernel
def pick_copies(
    row: int, ids: Ints, top_k: int, copies: Ints, experts: int, stride: int, out: Ints
) -> None:
    for choice in range(row * top_k, (row + 1) * top_k):
        out[choice] = -1
        if 0 <= ids[choice] < experts:
            own = copies + ids[choice] * stride
            out[choice] = own[1 + row % own[0]]

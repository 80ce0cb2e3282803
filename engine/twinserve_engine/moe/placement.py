"""Which ranks hold which experts, as pure functions.

A placement is int32 [expert groups, slots of one group]: the expert in each slot. Slots are
numbered group by group. Every expert is in at least one group, and in none twice.
"""

import numpy as np

# A smaller gain in the busiest group's load is noise, and not worth moving weights for.
_LEAST_GAIN = 0.01


def first_placement(experts: int, groups: int, held: int) -> np.ndarray:
    return np.arange(groups * held, dtype=np.int32).reshape(groups, held) % experts


def list_copies(placement: np.ndarray, first_turn: int) -> np.ndarray:
    """For `Kernels.pick_copies`: each expert's number of slots, then those slots."""
    by_expert, copies = np.argsort(placement, axis=None, kind="stable"), _count_copies(placement)
    turns = (first_turn + np.arange(len(placement))) % copies[:, None]
    slots = by_expert[(copies.cumsum() - copies)[:, None] + turns]
    return np.column_stack([copies, slots]).astype(np.int32)


def group_loads(placement: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The copies of an expert share its tokens equally."""
    return (counts / _count_copies(placement))[placement].sum(1)


def rebalance(placement: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A placement whose busiest group has less to do, or else the same one.

    It is reached by small changes to the given one, so that few weights have to move.
    """
    changed = placement.copy()
    while _reassign_a_copy(changed, counts):
        pass
    while _swap_out_of_busiest_group(changed, counts):
        pass
    before, after = (group_loads(each, counts).max() for each in (placement, changed))
    return changed if after < before * (1 - _LEAST_GAIN) else placement


def find_sources(old: np.ndarray, new: np.ndarray) -> list[tuple[int, int]]:
    """(source slot, target slot) for every slot whose expert changes, in order of target."""
    held, moves = old.shape[1], []
    for target in np.flatnonzero(old != new).tolist():
        holders = np.flatnonzero(old == new.flat[target]).tolist()
        own = [slot for slot in holders if slot // held == target // held]
        moves.append((own[0] if own else holders[target % len(holders)], target))
    return moves


def _count_copies(placement: np.ndarray) -> np.ndarray:
    return np.bincount(placement.ravel())


def _reassign_a_copy(placement: np.ndarray, counts: np.ndarray) -> bool:
    """Gives the expert with the most load per copy a slot from the one that misses it least."""
    copies = _count_copies(placement)
    shares = np.where(copies < len(placement), counts / copies, 0)
    taker = shares.argmax()
    share_after_giving = np.where(copies > 1, counts / np.maximum(copies - 1, 1), np.inf)
    costs = share_after_giving[placement]
    costs[(placement == taker).any(1)] = np.inf
    if costs.min() >= shares[taker]:
        return False
    placement.flat[costs.argmin()] = taker
    return True


def _swap_out_of_busiest_group(placement: np.ndarray, counts: np.ndarray) -> bool:
    shares = (counts / _count_copies(placement))[placement]
    loads = shares.sum(1)
    busiest = loads.argmax()
    # [slot of the busiest group, other group, its slot]
    relief = shares[busiest, :, None, None] - shares
    peaks = np.maximum(loads[busiest] - relief, loads[:, None] + relief)
    same = placement[busiest, :, None, None] == placement
    peaks[same.any(2, keepdims=True) | same.any(0, keepdims=True)] = np.inf
    # Each swap need only gain a little, as many may add up.
    if peaks.min() >= loads[busiest] * (1 - _LEAST_GAIN / 4):
        return False
    own, group, slot = np.unravel_index(peaks.argmin(), peaks.shape)
    placement[[busiest, group], [own, slot]] = placement[[group, busiest], [slot, own]]
    return True

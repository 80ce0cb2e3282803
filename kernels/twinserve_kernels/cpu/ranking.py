"""Picking the largest values of a list."""

from twinserve_kernels.cpu.kernel import compiled
from twinserve_kernels.cpu.pointers import Floats, Ints


@compiled
def find_largest(values: Floats, length: int, count: int, indices: Ints) -> None:
    """Writes `count` distinct indices, from 1 to `length` of them, largest value first.

    Ties go to the lower index.
    """
    for index in range(length):
        value = values[index]
        if index < count or value > values[indices[count - 1]]:
            place = min(index, count - 1)
            while place > 0 and value > values[indices[place - 1]]:
                indices[place] = indices[place - 1]
                place -= 1
            indices[place] = index

"""How a worker's ranks are grouped, and what each kind of block is divided over."""

from dataclasses import dataclass, field
from enum import IntEnum

from twinserve_common.errors import StartupError
from twinserve_common.settings import Parallelism


class Scope(IntEnum):
    """A group of ranks, and the token rows that they own between them.

    Each rank owns a slice of its attention replica's rows. A block that is divided over a scope
    needs all of that scope's rows, and yields a sum that is still partial over it.
    """

    RANK = 0
    REPLICA = 1
    WORLD = 2


@dataclass(frozen=True)
class Sharding:
    """This rank's place among those that divide a block. It cuts the weights, and its scope is
    what the block declares to the boundary plan, so the two cannot disagree.
    """

    scope: Scope = Scope.RANK
    index: int = 0
    size: int = 1

    def divide(self, count: int, what: str) -> int:
        if count % self.size:
            raise StartupError(f"{count} {what} cannot be divided among {self.size} ranks")
        return count // self.size


@dataclass(frozen=True)
class Topology:
    """Ranks are numbered replica by replica, and expert group by expert group."""

    flags: Parallelism = field(default_factory=Parallelism)
    rank: int = 0

    def __post_init__(self) -> None:
        flags = self.flags
        for flag, size in ("--dp-size", flags.dp_size), ("--ep-size", self.expert_groups):
            if flags.tp_size % size:
                raise StartupError(f"{flag} {size} must divide --tp-size {flags.tp_size}")
        if flags.moe_dense_tp_size not in (None, *(widths := {1, self.replica_size, self.size})):
            raise StartupError(f"--moe-dense-tp-size must be one of {sorted(widths)}")
        if self.dispatches and not 1 < self.expert_groups == self.size:
            raise StartupError(
                f"--moe-a2a-backend {flags.moe_a2a_backend} needs several ranks, "
                "and --ep-size equal to --tp-size"
            )
        if flags.ep_num_redundant_experts and self.expert_groups == 1:
            raise StartupError("--ep-num-redundant-experts needs --ep-size above 1")

    @property
    def size(self) -> int:
        return self.flags.tp_size

    @property
    def replicas(self) -> int:
        return self.flags.dp_size

    @property
    def replica_size(self) -> int:
        return self.size // self.replicas

    @property
    def replica(self) -> int:
        return self.rank // self.replica_size

    @property
    def dispatches(self) -> bool:
        return self.flags.moe_a2a_backend != "none"

    @property
    def expert_groups(self) -> int:
        return self.flags.ep_size or (self.size if self.dispatches else 1)

    def members(self, scope: Scope) -> range:
        size = (1, self.replica_size, self.size)[scope]
        first = self.rank // size * size
        return range(first, first + size)

    def sharding(self, scope: Scope) -> Sharding:
        """Scopes with the same members go by the name of the narrowest."""
        members = self.members(scope)
        narrowest = next(each for each in Scope if self.members(each) == members)
        return Sharding(narrowest, members.index(self.rank), len(members))

    @property
    def scopes(self) -> set[Scope]:
        """Those that differ in their members."""
        return {self.sharding(scope).scope for scope in Scope}

    @property
    def everyone(self) -> Sharding:
        return self.sharding(Scope.WORLD)

    @property
    def attention(self) -> Sharding:
        """Of attention and KDA heads, and of the vocabulary."""
        return self.sharding(Scope.REPLICA)

    @property
    def dense(self) -> Sharding:
        width = self.flags.moe_dense_tp_size or self.size
        return next(each for each in map(self.sharding, Scope) if each.size == width)

    @property
    def moe(self) -> Sharding:
        """Of an expert layer as a whole, and of its shared expert.

        A dispatcher brings each rank's own tokens back finished, so no sum is left to do.
        """
        return self.sharding(Scope.RANK if self.dispatches else Scope.WORLD)

    @property
    def expert_group(self) -> Sharding:
        """Which of the routed experts this rank holds."""
        groups = self.expert_groups
        return Sharding(self.moe.scope, self.rank // (self.size // groups), groups)

    @property
    def expert_width(self) -> Sharding:
        """Which channels of each of them."""
        size = self.size // self.expert_groups
        return Sharding(self.moe.scope, self.rank % size, size)

"""A worker's cache as rank 0 sees it: leases, and whole parts however the heads are divided."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.cache.allocator import Allocator, Lease
from twinserve_engine.cache.layout import CacheLayout, KvPart, Part, StatePart
from twinserve_engine.cache.shard import CacheShard
from twinserve_engine.cache.sizing import Capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.models.config import ModelConfig
from twinserve_engine.ranks.world import World
from twinserve_kernels.batch import PAGE_SIZE


class CachePool:
    """Only the engine thread uses it."""

    def __init__(
        self,
        config: ModelConfig,
        shard: ModelConfig,
        device: Device,
        capacity: Capacity,
        world: World,
        is_fp8: bool,
    ) -> None:
        self._world = world
        self._topology = topology = world.topology
        self.layout = CacheLayout.of(config, device.kernels.dtype, is_fp8)
        self.allocator = Allocator(capacity.pages, capacity.slots, PAGE_SIZE, topology.replicas)
        self.shard = CacheShard(shard, device, capacity, is_fp8)
        self._map_everywhere = world.share("map pages", self._map)
        self._read_everywhere = world.share("read cache", self._read)
        self._write_everywhere = world.share("write cache", self._write)
        self._save_everywhere = world.share("save state", self._on_replica(self.shard.save_state))
        self._restore_everywhere = world.share(
            "restore state", self._on_replica(self.shard.restore_state)
        )
        self.snapshot_pages = self.shard.snapshot_pages

    def map_pages(self, leases: Iterable[Lease]) -> None:
        """Brings the page tables up to date, in one write for all leases."""
        cells = []
        for lease in leases:
            for column in range(lease.mapped_pages, len(lease.pages)):
                cells.append((lease.replica, lease.slot, column, lease.pages[column]))
            lease.mapped_pages = len(lease.pages)
        if cells:
            self._map_everywhere(np.array(cells, np.int32))

    def read(self, lease: Lease, part: Part) -> Tensor:
        """A copy of the part's bytes, on the device."""
        return self.layout.join(part, self._read_everywhere(_locate(lease, part)))

    def write(self, lease: Lease, part: Part, data: Tensor) -> None:
        self._write_everywhere(_locate(lease, part), data=data)

    def save_state(self, lease: Lease, pages: Sequence[int]) -> None:
        self._save_everywhere(np.array([lease.replica, lease.slot, *pages], np.int32))

    def restore_state(self, lease: Lease, pages: Sequence[int]) -> None:
        self._restore_everywhere(np.array([lease.replica, lease.slot, *pages], np.int32))

    def _on_replica(self, copy: Callable[[int, np.ndarray], None]) -> Callable[[np.ndarray], None]:
        replica = self._topology.replica
        return lambda where: copy(int(where[1]), where[2:]) if where[0] == replica else None

    def _map(self, cells: np.ndarray) -> None:
        if len(own := cells[cells[:, 0] == self._topology.replica]):
            self.shard.map_pages(*own[:, 1:].T.copy())

    def _read(self, location: np.ndarray) -> list[Tensor]:
        """On rank 0, returns each distinct shard. The ranks of a replica may hold copies."""
        part, slot, pages, members = self._unpack(location)
        rank, shards = self._topology.rank, []
        for holder in members[:: len(members) // self._distinct_shards(part)]:
            if holder == rank:
                shards.append(self.shard.read(part, slot, pages))
                if rank:
                    self._world.send(shards[0], 0)
            elif rank == 0:
                shards.append(self._receive(part, holder))
        return shards

    def _write(self, location: np.ndarray, data: Tensor | None = None) -> None:
        part, slot, pages, members = self._unpack(location)
        if data is None:
            if self._topology.rank in members:
                self.shard.write(part, slot, pages, self._receive(part, 0))
            return
        shards = self.layout.split(part, data, self._distinct_shards(part))
        for index, member in enumerate(members):
            shard = shards[index * len(shards) // len(members)]
            if member:
                self._world.send(shard, member)
            else:
                self.shard.write(part, slot, pages, shard)

    def _receive(self, part: Part, sender: int) -> Tensor:
        size = self.shard.layout.part_bytes(part)
        data = self.shard.page_table.new_empty(size, dtype=torch.uint8)
        return self._world.receive(data, sender)

    def _distinct_shards(self, part: Part) -> int:
        return self.layout.part_bytes(part) // self.shard.layout.part_bytes(part)

    def _unpack(self, location: np.ndarray) -> tuple[Part, int, np.ndarray, range]:
        replica, slot, start, count = location[:4].tolist()
        size = self._topology.replica_size
        part = KvPart(start, count) if count else StatePart(start)
        return part, slot, location[4:], range(replica * size, (replica + 1) * size)


def _locate(lease: Lease, part: Part) -> np.ndarray:
    """Replica, slot, then a token range and its pages, or a layer and 0."""
    if isinstance(part, StatePart):
        return np.array([lease.replica, lease.slot, part.layer, 0], np.int32)
    pages = lease.pages[part.start // PAGE_SIZE : (part.start + part.count - 1) // PAGE_SIZE + 1]
    return np.array([lease.replica, lease.slot, part.start, part.count, *pages], np.int32)

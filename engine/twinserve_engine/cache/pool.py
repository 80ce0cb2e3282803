"""The tensors behind pages and slots. Only the engine thread touches them.

Every read and write is queued on the device's one compute stream, so a page can be leased again
as soon as it is released: its next writer runs after any step that still reads it.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.cache.allocator import Allocator, Lease
from twinserve_engine.cache.layout import CacheLayout, KvPart, Part
from twinserve_engine.cache.sizing import Capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.layers.block import LayerCache
from twinserve_engine.models.config import ModelConfig
from twinserve_kernels.batch import PAGE_SIZE


class CachePool:
    def __init__(self, config: ModelConfig, device: Device, capacity: Capacity) -> None:
        pages, slots = capacity.pages, capacity.slots
        self._device = device
        self._kernels = kernels = device.kernels
        self.layout = layout = CacheLayout.of(config, kernels.dtype)
        self.allocator = Allocator(pages, slots, PAGE_SIZE)
        self.page_table = torch.zeros(
            (slots + 1, self.allocator.pages_for(capacity.context_length)),
            dtype=torch.int32,
            device=kernels.device,
        )
        self._kv = kernels.new_kv_cache(
            layout.kv_layers, pages + 1, layout.kv.heads, layout.kv.width
        )
        states = layout.state_layers, slots + 1
        self._conv = torch.empty(
            states + layout.state.conv, dtype=layout.dtype, device=kernels.device
        )
        self._recurrent = torch.empty(
            states + layout.state.recurrent, dtype=torch.float32, device=kernels.device
        )
        self.layer_caches: list[LayerCache] = [()] * len(config.stages)
        for layer, stage in enumerate(config.kv_layers):
            self.layer_caches[stage] = (self._kv[layer],)
        for layer, stage in enumerate(config.state_layers):
            self.layer_caches[stage] = self._conv[layer], self._recurrent[layer]
        if device.defaults.warms_up:
            self._warm_up()

    def _warm_up(self) -> None:
        """Runs the kernels of a handoff, on the scratch page and slot."""
        scratch = Lease("warm-up", slot=0, pages=[0])
        for part in self.layout.parts(0, PAGE_SIZE, with_state=True):
            self.write(scratch, part, self.read(scratch, part))

    def map_pages(self, leases: Iterable[Lease]) -> None:
        """Brings the page table up to date, in one write for all leases."""
        cells: list[int] = []
        pages: list[int] = []
        columns = self.page_table.shape[1]
        for lease in leases:
            if lease.mapped_pages < len(lease.pages):
                row = lease.slot * columns
                cells += range(row + lease.mapped_pages, row + len(lease.pages))
                pages += lease.pages[lease.mapped_pages :]
                lease.mapped_pages = len(lease.pages)
        if cells:
            upload = self._device.upload
            self.page_table.view(-1).index_copy_(
                0, upload(np.array(cells, np.int64)), upload(np.array(pages, np.int32))
            )

    def read(self, lease: Lease, part: Part) -> Tensor:
        """A copy of the part's bytes, on the device."""
        if isinstance(part, KvPart):
            return _as_bytes(self._kernels.read_kv(self._kv, self._cache_rows(lease, part)))
        return torch.cat(self._state_bytes(lease, part.layer))

    def write(self, lease: Lease, part: Part, data: Tensor) -> None:
        """The reverse of `read`."""
        layout = self.layout
        if isinstance(part, KvPart):
            values = data.view(layout.dtype).view(layout.kv_layers, layout.kv.heads, part.count, -1)
            self._kernels.write_kv(self._kv, self._cache_rows(lease, part), values)
        else:
            recurrent, conv = self._state_bytes(lease, part.layer)
            recurrent.copy_(data[: len(recurrent)])
            conv.copy_(data[len(recurrent) :])

    def _state_bytes(self, lease: Lease, layer: int) -> list[Tensor]:
        return [_as_bytes(pool[layer, lease.slot]) for pool in (self._recurrent, self._conv)]

    def _cache_rows(self, lease: Lease, part: KvPart) -> Tensor:
        first_page, skipped = divmod(part.start, PAGE_SIZE)
        pages = lease.pages[first_page : self.allocator.pages_for(part.start + part.count)]
        rows = np.array(pages, np.int32)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE, dtype=np.int32)
        return self._device.upload(rows.ravel()[skipped : skipped + part.count])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)

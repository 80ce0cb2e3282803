"""One rank's tensors behind the pages and slots of its replica.

Every read and write is queued on the device's one compute stream, so a page can be leased again
as soon as it is released: its next writer runs after any step that still reads it.
"""

import numpy as np
import torch
from torch import Tensor

from twinserve_engine.cache.layout import CacheLayout, KvPart, Part
from twinserve_engine.cache.sizing import Capacity
from twinserve_engine.devices.interface import Device
from twinserve_engine.layers.block import LayerCache
from twinserve_engine.models.config import ModelConfig
from twinserve_kernels.batch import PAGE_SIZE


class CacheShard:
    def __init__(
        self, shard: ModelConfig, device: Device, capacity: Capacity, is_fp8: bool
    ) -> None:
        self._device = device
        self._kernels = kernels = device.kernels
        self.layout = layout = CacheLayout.of(shard, kernels.dtype, is_fp8)
        table_shape = capacity.slots + 1, -(-capacity.context_length // PAGE_SIZE)
        self.page_table = torch.zeros(table_shape, dtype=torch.int32, device=kernels.device)
        self._kv = kernels.new_kv_cache(
            layout.kv_layers, capacity.pages + 1, layout.kv.heads, layout.kv.width, layout.kv_dtype
        )
        states = layout.state_layers, capacity.slots + 1
        self._conv = self._kv.new_empty(states + layout.state.conv, dtype=layout.dtype)
        self._recurrent = self._kv.new_empty(states + layout.state.recurrent, dtype=torch.float32)
        self.layer_caches: list[LayerCache] = [()] * len(shard.stages)
        for layer, stage in enumerate(shard.kv_layers):
            self.layer_caches[stage] = (self._kv[layer],)
        for layer, stage in enumerate(shard.state_layers):
            self.layer_caches[stage] = self._conv[layer], self._recurrent[layer]
        if device.defaults.warms_up:
            scratch_page = np.zeros(1, np.int32)
            for part in layout.parts(0, PAGE_SIZE, with_state=True):
                self.write(part, 0, scratch_page, self.read(part, 0, scratch_page))

    def map_pages(self, slots: np.ndarray, columns: np.ndarray, pages: np.ndarray) -> None:
        cells = slots.astype(np.int64) * self.page_table.shape[1] + columns
        upload = self._device.upload
        self.page_table.view(-1).index_copy_(0, upload(cells), upload(pages))

    def read(self, part: Part, slot: int, pages: np.ndarray) -> Tensor:
        """A copy of the part's bytes, on the device. `pages` are those that the part spans."""
        if isinstance(part, KvPart):
            return _as_bytes(self._kernels.read_kv(self._kv, self._cache_rows(part, pages)))
        return torch.cat(self._state_bytes(slot, part.layer))

    def write(self, part: Part, slot: int, pages: np.ndarray, data: Tensor) -> None:
        layout = self.layout
        if isinstance(part, KvPart):
            values = data.view(layout.kv_dtype).view(
                layout.kv_layers, layout.kv.heads, part.count, -1
            )
            self._kernels.write_kv(self._kv, self._cache_rows(part, pages), values)
        else:
            recurrent, conv = self._state_bytes(slot, part.layer)
            recurrent.copy_(data[: len(recurrent)])
            conv.copy_(data[len(recurrent) :])

    @property
    def snapshot_pages(self) -> int:
        return -(-self.layout.slot_bytes // max(self.layout.token_bytes * PAGE_SIZE, 1))

    def save_state(self, slot: int, pages: np.ndarray) -> None:
        """Stores all layers' state as raw bytes in the memory of `snapshot_pages` KV pages."""
        states = [_as_bytes(pool[:, slot]) for pool in (self._recurrent, self._conv)]
        padding = len(pages) * PAGE_SIZE * self.layout.token_bytes - self.layout.slot_bytes
        data = torch.cat([*states, states[0].new_zeros(padding)]).view(self._kv.dtype)
        self._kv.index_copy_(
            1, self._index(pages), data.view(len(self._kv), -1, *self._kv.shape[2:])
        )

    def restore_state(self, slot: int, pages: np.ndarray) -> None:
        data = _as_bytes(self._kv.index_select(1, self._index(pages)))
        for pool in self._recurrent, self._conv:
            state = pool[:, slot]
            state.copy_(data[: state.nbytes].view(pool.dtype).view(state.shape))
            data = data[state.nbytes :]

    def _index(self, pages: np.ndarray) -> Tensor:
        return self._device.upload(pages.astype(np.int64))

    def _state_bytes(self, slot: int, layer: int) -> list[Tensor]:
        return [_as_bytes(pool[layer, slot]) for pool in (self._recurrent, self._conv)]

    def _cache_rows(self, part: KvPart, pages: np.ndarray) -> Tensor:
        rows = pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE, dtype=np.int32)
        return self._device.upload(rows.ravel()[part.start % PAGE_SIZE :][: part.count])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)

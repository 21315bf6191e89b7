"""Host buffers with a device view, for Ascend NPUs, CUDA and the CPU."""

from ascend_uva_buffer.arena import UvaArena
from ascend_uva_buffer.buffer import UvaBuffer
from ascend_uva_buffer.mapping import device_view
from ascend_uva_buffer.modes import Mode, default_mode
from ascend_uva_buffer.ring import UvaRing
from ascend_uva_buffer.table import UvaTable

__all__ = ["Mode", "UvaArena", "UvaBuffer", "UvaRing", "UvaTable", "default_mode", "device_view"]

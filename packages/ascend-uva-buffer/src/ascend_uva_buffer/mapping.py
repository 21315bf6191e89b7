"""Device tensors over pinned host memory."""

import ctypes

import torch

from ascend_uva_buffer.devices import Device, resolve


class NotMappedError(RuntimeError):
    """The device has no address for this host memory."""


def device_view(tensor: torch.Tensor, device: Device = None) -> torch.Tensor:
    """A tensor on `device` over the memory of the pinned `tensor`, which it keeps alive."""
    device = resolve(device)
    if tensor.device.type != "cpu":
        raise ValueError(f"Expected a pinned CPU tensor, but this one is on {tensor.device}.")
    if device.type == "cpu":
        return tensor
    if tensor.numel() == 0:
        return torch.empty_like(tensor, device=device)
    if not tensor.is_pinned():
        raise ValueError("The device can only read pinned memory. Call `.pin_memory()` first.")

    host = tensor.untyped_storage()
    with torch.accelerator.device_index(device.index):
        if device.type == "npu":
            import torch_npu

            # torch's own constructor would leave out the format descriptor that operators read.
            wrap = torch_npu._C._construct_storage_from_data_pointer
            address = _npu_address(host.data_ptr())
        else:
            wrap = torch._C._construct_storage_from_data_pointer
            address = host.data_ptr()
        storage = wrap(address, device, host.nbytes())
    # torch preserves a storage's Python object for as long as any tensor uses the storage.
    storage._host = host

    # The pinned allocator sees copies but not kernels. After one copy, it holds the block back
    # when it is freed, until the work queued on this stream by then is done.
    first_byte = torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)[:1]
    first_byte.to(device, non_blocking=True)

    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _npu_address(host_address: int) -> int:
    # torch_npu only warns when it cannot register, and has no query for it, so ask CANN.
    lookup = getattr(ctypes.CDLL("libascendcl.so"), "aclrtHostGetDevicePointer", None)
    address = ctypes.c_void_p()
    # Unregistered memory can give success together with a null address.
    if (
        lookup is None
        or lookup(ctypes.c_void_p(host_address), ctypes.byref(address), ctypes.c_uint32(0))
        or not address.value
    ):
        raise NotMappedError(
            "CANN has not registered pinned memory. That takes pinned_mem_register:True in "
            "PYTORCH_NPU_ALLOC_CONF before torch_npu starts, CANN 8.5, driver 26.0.RC1, an A2 or "
            "later, and pin_memory_expandable_segments off."
        )
    return address.value

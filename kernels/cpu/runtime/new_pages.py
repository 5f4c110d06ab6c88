"""Fills new memory on all threads, since the first touch of a page costs many times more than filling it."""

from numba import types
from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import I8, Emitter, Value
from warmslot.kernels.cpu.isa.simd import number, operation
from warmslot.kernels.cpu.runtime.kernel import Kernel, Longs, Work


@operation(types.none, number)
def _clear_byte(e: Emitter, address: Value) -> None:
    e.store(I8(0), e.b.inttoptr(address, I8.as_pointer()))


@operation(types.none, number, number, number)
def _copy_bytes(e: Emitter, source: Value, target: Value, count: Value) -> None:
    cgutils.raw_memcpy(e.b, *(e.b.inttoptr(address, I8.as_pointer()) for address in (target, source)), count, 1)


@Kernel
def fill_pages(work: Work, addresses: Longs, page_bytes: int) -> None:
    """Copies from the first address to the second. Work units are the system's pages.

    If the first address is 0, the target is still zeros, and is only touched.
    """
    source, target, start = addresses[0], addresses[1], work.first * page_bytes
    if source:
        _copy_bytes(source + start, target + start, work.last * page_bytes - start)
    else:
        for page in range(work.first, work.last):
            _clear_byte(target + page * page_bytes)

"""A GPU allocator that puts a guard band on both sides of every allocation."""

import ctypes
import os

import torch

POISON = 0xFF  # NaN in every floating-point type, so that an unwritten or stray element shows
GUARD = 512


class Arena:
    """Hands out poisoned memory from one block, and reuses none of it within a case."""

    def __init__(self, size):
        self.size, self.base, self.used, self.spans, self.live = size, None, GUARD, [], set()
        pointer, int_, size_t = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
        self.callbacks = (
            ctypes.CFUNCTYPE(pointer, size_t, int_, pointer)(self.allocate),
            ctypes.CFUNCTYPE(None, pointer, size_t, int_, pointer)(self.free),
        )
        addresses = (ctypes.cast(callback, pointer).value for callback in self.callbacks)
        torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
        torch.cuda.init()
        base = pointer()
        runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
        assert runtime.cudaMalloc(ctypes.byref(base), size_t(size)) == 0
        self.base = base.value
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.base, False),
            "version": 2,
        }
        self.bytes = torch.as_tensor(self, device="cuda").fill_(POISON)

    def allocate(self, size, _device, _stream):
        if size == 0:
            return None
        start = self.used
        self.used = -(-(start + size + GUARD) // GUARD) * GUARD
        if self.used > self.size:
            print("the arena is full", flush=True)
            os._exit(1)
        self.spans.append((start, start + size))
        self.live.add(start)
        return self.base + start

    def free(self, address, *_):
        if address:
            self.live.remove(address - self.base)

    def check_guards(self):
        starts = [edge for begin, end in self.spans for edge in (begin - GUARD, end)]
        indices = torch.tensor(starts, device="cuda")[:, None] + torch.arange(GUARD, device="cuda")
        assert (self.bytes[indices] == POISON).all(), "a guard band was overwritten"

    def rewind(self):
        """Poisons everything after the last live allocation, and hands it out again."""
        self.spans = [span for span in self.spans if span[0] in self.live]
        kept = -(-(max((end for _, end in self.spans), default=0) + GUARD) // GUARD) * GUARD
        self.bytes[kept : self.used].fill_(POISON)
        self.used = kept

"""The interpreter has no barrier for a whole block, so each kernel gets one more as scratch."""

from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.common.launch import pallas_kernel

_barriers = []  # Of the kernel that is being traced.


def kernel(body, *, scratch_types, num_threads, **options):
    def with_barrier(*refs):
        _barriers.append(refs[-1] if num_threads > 1 else None)
        body(*refs[:-1])
        _barriers.pop()

    scratch = [*scratch_types, plgpu.Barrier(num_arrivals=num_threads)]
    return pallas_kernel(with_barrier, scratch_types=scratch, num_threads=num_threads, **options)


def sync():
    if (barrier := _barriers[-1]) is not None:
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

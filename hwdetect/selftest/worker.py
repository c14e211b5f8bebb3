"""The part of selftest that runs in the child process, with JAX."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from hwdetect.host.sources.jax import describe_device, explain

TIMING_SECONDS = 0.25
Message = dict[str, Any]


def run() -> Iterator[Message]:
    """Yields the devices, then a `start` and a `result` for each step on each."""
    try:
        import jax

        devices = jax.local_devices()
    except Exception as error:
        yield {"error": explain(error)}
        return
    yield {"version": jax.__version__, "devices": list(map(describe_device, devices))}
    for dtype in dict.fromkeys(map(_dtype, devices)):
        group = [(number, device) for number, device in enumerate(devices) if _dtype(device) == dtype]
        for name, step in _steps(dtype, large=devices[0].platform != "cpu"):
            for number, device in group:
                yield {"start": name, "device": number}
                try:
                    result = step(device)
                except Exception as error:
                    result = {"correct": False, "message": explain(error)}
                yield {"result": {"name": name, **result}, "device": number}


def _dtype(device: Any) -> str:
    """The type that training on this device would use."""
    capability = str(getattr(device, "compute_capability", ""))
    if device.platform == "cpu" or capability.startswith(("5.", "6.")):
        return "float32"
    return "float16" if capability.startswith("7.") else "bfloat16"


def _steps(dtype: str, large: bool) -> Iterator[tuple[str, Callable[[Any], Message]]]:
    from functools import partial

    import jax.numpy as jnp
    import numpy as np

    from hwdetect.selftest.workloads import workloads

    random = np.random.default_rng(0)
    yield "copy", partial(_copy, random.integers(0, 1 << 32, (64 if large else 8) << 20, np.uint32))
    for workload in workloads(large, precise=dtype == "float32"):
        inputs = [random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in workload.shapes]
        reference = workload.reference(*(array.astype(np.float32) for array in inputs))
        yield workload.name, partial(compute, workload, inputs, reference)


def _copy(data: Any, device: Any) -> Message:
    import jax
    import numpy as np

    there, back = [], []
    for _ in range(3):
        fresh = data.copy()
        start = time.perf_counter()
        buffer = jax.device_put(fresh, device).block_until_ready()
        there.append(time.perf_counter() - start)
        buffer = (~buffer).block_until_ready()  # The result exists only on the device, so no cached copy can answer.
        start = time.perf_counter()
        returned = np.asarray(buffer)
        back.append(time.perf_counter() - start)
        if not np.array_equal(returned, ~data):
            return {"correct": False, "message": "the buffer came back changed"}
    if device.platform == "cpu":  # JAX shares the host's memory there, so no transfer was timed.
        return {"correct": True}
    rates = [round(data.nbytes / min(times) / 1e9, 1) for times in (there, back)]
    return {"correct": True, "to_device_gb_per_s": rates[0], "from_device_gb_per_s": rates[1]}


def compute(workload: Any, inputs: list[Any], reference: Any, device: Any) -> Message:
    import jax

    from hwdetect.selftest.workloads import TOLERANCES, relative_error

    dtype = str(inputs[0].dtype)
    arguments = jax.block_until_ready([jax.device_put(array, device) for array in inputs])
    start = time.perf_counter()
    compiled = jax.jit(workload.on_device).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    first = compiled(*arguments).block_until_ready()
    best, total, calls = float("inf"), 0.0, 2
    while total < TIMING_SECONDS:  # Calls are queued without waiting, so that dispatch does not count.
        start = time.perf_counter()
        for _ in range(calls):
            last = compiled(*arguments)
        last.block_until_ready()
        elapsed = time.perf_counter() - start
        best, total, calls = min(best, elapsed / calls), total + elapsed, min(2 * calls, 32)
    errors = [relative_error(result, reference) for result in (first, last)]  # Cold and warm.
    error = None if None in errors else max(value or 0 for value in errors)
    correct = error is not None and error <= TOLERANCES[dtype]
    differs = "is not finite" if error is None else f"differs from NumPy by {error:.2g}, beyond {TOLERANCES[dtype]:g}"
    return {
        "correct": correct,
        "message": None if correct else f"the result {differs}",
        "dtype": dtype,
        "error": error,
        "tflops": float(f"{workload.flops / best / 1e12:.3g}"),
        "compile_seconds": round(compile_seconds, 3),
    }

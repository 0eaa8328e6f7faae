"""Peak memory of a morphological opening by a ball, from one Zarr store to another, through Dask."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np
import zarr

import vicinal as vc
from benchmarks.harness import get_peak_memory

THREAD_COUNT = 2  # each holds a chunk, its halo and the intermediate results


def main(shape=(4096, 1024, 1024), chunks=(64, 256, 256), radius=5):
    """Dask holds about five layers of chunks across the volume, so the chunks are thin along its longest axis."""
    with tempfile.TemporaryDirectory() as directory:
        src, dst = str(Path(directory, "source.zarr")), str(Path(directory, "opened.zarr"))
        noise = da.random.default_rng(0).integers(256, size=shape, dtype=np.uint8, chunks=chunks)
        da.store(noise, _create_store_like(noise, src), lock=False)
        # A new process, so that the peak covers only the opening.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(_measure_opening, src, dst, radius).result()
        _check_chunk_corner(src, dst, chunks, radius)
    print(
        f"{noise.nbytes / 1e9:.2f} GB of uint8 in chunks of {chunks}, opened by ball({radius}) "
        f"on {THREAD_COUNT} threads: {seconds:.0f} s, peak resident memory {peak / 1e9:.2f} GB"
    )


def _create_store_like(x, path):
    return zarr.create_array(path, shape=x.shape, chunks=x.chunksize, dtype=x.dtype, compressors=None)


def _measure_opening(src, dst, radius):
    start = time.perf_counter()
    opened = vc.opening(da.from_zarr(src), vc.ball(radius))
    da.store(opened, _create_store_like(opened, dst), lock=False, num_workers=THREAD_COUNT)
    return time.perf_counter() - start, get_peak_memory()


def _check_chunk_corner(src, dst, chunks, radius):
    """Compare the region where eight chunks meet with an in-memory opening."""
    region = tuple(slice(size - 4 * radius, size + 4 * radius) for size in chunks)
    inner = (slice(2 * radius, -2 * radius),) * 3
    expected = vc.opening(zarr.open_array(src)[region], vc.ball(radius))
    np.testing.assert_array_equal(zarr.open_array(dst)[region][inner], expected[inner])

"""Stops `tf.data`'s background threads before the interpreter is finalized.

During finalization, Python terminates any thread that acquires the GIL. An iterator's destructor would then wait
forever for a prefetched call of a CPU kernel.
"""

import atexit
import functools
import gc
from collections.abc import Iterator

import tensorflow as tf

from vicinal.frameworks.tensorflow.interfaces import OwnedIterator, OwnedMultiDeviceIterator


class _ResetOnRelease:
    def __del__(self) -> None:
        _reset_iterators()


@functools.cache
def register_exit_handler() -> None:
    """`atexit` releases its arguments after the last handler, so the program's handlers can still use an iterator."""
    atexit.register(id, _ResetOnRelease())


def _reset_iterators() -> None:
    """Reinitializing an iterator cancels and joins its threads, even if its resource has other references."""
    for iterator in gc.get_referrers(OwnedIterator, OwnedMultiDeviceIterator):
        if type(iterator) not in (OwnedIterator, OwnedMultiDeviceIterator):
            continue
        resource = getattr(iterator, "_iterator_resource", getattr(iterator, "_multi_device_iterator_resource", None))
        if resource is None or tf.is_symbolic_tensor(resource):  # its constructor failed, or it belongs to a graph
            continue
        with tf.device(resource.device):
            dataset = tf.data.Dataset.from_generator(_raise_exit_error, output_signature=iterator.element_spec)
            variant = tf.data.experimental.to_variant(dataset)
            if type(iterator) is OwnedIterator:
                tf.raw_ops.MakeIterator(dataset=variant, iterator=resource)
            else:
                tf.raw_ops.MultiDeviceIteratorInit(dataset=variant, multi_device_iterator=resource, max_buffer_size=1)


def _raise_exit_error() -> Iterator[None]:
    raise RuntimeError("the interpreter is exiting, so vicinal has stopped this tf.data iterator")

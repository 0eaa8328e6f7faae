"""TensorFlow's private interfaces, which are checked once on import. None has a public equivalent."""

import tensorflow as tf

from vicinal.frameworks.versions import require_interfaces

with require_interfaces(tf, "2.19 to 2.22"):
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator
    from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator
    from tensorflow.python.eager.record import could_possibly_record, record_operation, stop_recording
    from tensorflow.python.ops.gradients_util import PossibleTapeGradientTypes
    from tensorflow.python.saved_model.save_context import in_save_context

    EagerTensor = tf.__internal__.EagerTensor
    _ = tf.__internal__.get_enclosing_xla_context  # used by kernels/reference/namespaces/tensorflow.py

__all__ = [
    "EagerTensor",
    "OwnedIterator",
    "OwnedMultiDeviceIterator",
    "PossibleTapeGradientTypes",
    "could_possibly_record",
    "in_save_context",
    "record_operation",
    "stop_recording",
]

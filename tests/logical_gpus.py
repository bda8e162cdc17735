"""`python -m tests.logical_gpus` is `tfmp`, on one GPU that TensorFlow takes for `--num_gpus`. That uses no NCCL."""

import os
import sys
from dataclasses import replace

from tfmp.engines.opening import load_framework
from tfmp.hardware import nvml

if __name__ == "__main__":
    load_framework("tensorflow")
    import tensorflow as tf

    from tfmp.cli.main import run

    count = int(sys.argv[sys.argv.index("--num_gpus") + 1])
    share = tf.config.LogicalDeviceConfiguration(memory_limit=int(os.environ.get("MEGABYTES_EACH", 2048)))
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [share] * count)
    tf.config.list_logical_devices()  # starts TensorFlow, after which its devices stay as they are
    gpu_query = nvml.query_gpus()
    nvml.query_gpus = lambda: replace(gpu_query, gpus=gpu_query.gpus[:1] * count)
    run()

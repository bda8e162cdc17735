"""Stores the demo corpus under WMT14's TFDS name, with no network. Usage: python tests/tfds_fixture.py FOLDER"""

import os
import sys

from tfmp.data.demo import demo_pairs

TRAIN = demo_pairs("train")[:400]
VALIDATION = demo_pairs("validation")[:8]


def make_tfds_fixture(folder, file_format="tfrecord"):
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.dataset_builders.store_as_tfds_dataset(
        name="wmt14_translate",
        config="de-en",
        version="1.0.0",
        features=tfds.features.Translation(languages=["de", "en"]),
        split_datasets={"train": _examples(TRAIN), "validation": _examples(VALIDATION)},
        data_dir=str(folder),
        file_format=file_format,
        # Several shards, as the real corpus has.
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3),
    )


def _examples(pairs):
    return [(number, {"en": english, "de": german}) for number, (english, german) in enumerate(pairs)]


if __name__ == "__main__":
    make_tfds_fixture(sys.argv[1])

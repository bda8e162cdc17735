"""R-Drop (Liang et al., 2021): each row runs twice with different dropout, and the two passes are made to agree."""

from keras import ops

from tfmp.kernels.interface import Tensor

_SECOND_PASS = 0x5BD1E995  # any well-mixed bits will do


def both_passes(rows: Tensor, dropout_keys: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and then their copies. A copy's key follows from its row's, so any split of an update agrees."""
    return ops.concatenate([rows, rows]), ops.concatenate([dropout_keys, ops.bitwise_xor(dropout_keys, _SECOND_PASS)])

"""The precisions that tfmp knows, and the facts about each."""

from dataclasses import dataclass

FP16_LARGEST = 65_504.0
FP16_UNDERFLOW = 2.0**-25  # anything smaller rounds to zero


@dataclass(frozen=True)
class Precision:
    policy: str  # Keras's
    dtypes: tuple[str, ...]  # of a matmul's operands, as the frameworks name them
    hlo_dtypes: tuple[str, ...]  # the same, as XLA does
    first_capability: tuple[int, int]  # of the GPUs that accelerate it
    alignment: int | None  # tensor cores want sizes that are multiples of this; None where they cannot be used

    @property
    def is_mixed(self) -> bool:
        return self.policy != "float32"


PRECISIONS = {
    "fp32": Precision("float32", ("float32",), ("f32",), (0, 0), None),
    "tf32": Precision("float32", (), ("tf32",), (8, 0), 4),
    "fp16": Precision("mixed_float16", ("float16",), ("f16",), (7, 0), 8),
    "bf16": Precision("mixed_bfloat16", ("bfloat16",), ("bf16",), (8, 0), 8),
    # The kernels take the dense layers down from bf16.
    "fp8": Precision("mixed_bfloat16", ("float8_e4m3fn", "float8_e5m2"), ("f8e4m3fn", "f8e5m2"), (8, 9), 16),
}


def precision_of(dtype: str, tf32: bool = False) -> str:
    """In which a matmul of that dtype multiplies, by the frameworks' name or XLA's. Any other dtype is its own name."""
    name = next((name for name, each in PRECISIONS.items() if dtype in each.dtypes + each.hlo_dtypes), dtype)
    return "tf32" if name == "fp32" and tf32 else name

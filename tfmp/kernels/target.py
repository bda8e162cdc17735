"""What the fused kernels are compiled for, and how XLA is told to launch one."""

from typing import NamedTuple

# The newest PTX that each CUDA release reads. Older than 12.0 has none for Hopper, and no framework here runs on it.
_PTX_VERSIONS = {(12, 0): 80, (12, 1): 81, (12, 2): 82, (12, 3): 83, (12, 4): 84, (12, 5): 85, (12, 8): 87, (12, 9): 88}


class Target(NamedTuple):
    capability: tuple[int, int]
    ptx_version: int

    @classmethod
    def of(cls, capability: tuple[int, int], driver_cuda: tuple[int, int] | None) -> "Target":
        """The driver assembles the PTX, so its version must be one that the driver knows."""
        known = [ptx for cuda, ptx in _PTX_VERSIONS.items() if driver_cuda is None or cuda <= driver_cuda]
        newest = max(known, default=min(_PTX_VERSIONS.values()))
        # Triton assembles it too, and before Blackwell, Triton 3.7 does that with CUDA 12.8.
        return cls(capability, newest if capability >= (10, 0) else min(newest, _PTX_VERSIONS[12, 8]))


def ptx_call_config(name: str, ptx: str, programs: int = 1, threads: int = 1, shared_bytes: int = 0) -> str:
    """`ptx` is escaped for an MLIR string."""
    return (
        f'{{name = "{name}", kernel_type = "ptx", kernel_data = "{ptx}", '
        f"grid_x = {programs}, grid_y = 1, grid_z = 1, block_x = {threads}, block_y = 1, block_z = 1, "
        f"shared_mem_bytes = {shared_bytes}}}"
    )

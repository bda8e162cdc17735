"""`python tests/lowering.py BACKEND` compiles the fused kernels and lowers Transformer-big's step with them.

It needs no GPU, and nothing but an installed tfmp. It raises unless all is well.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

from tfmp.config import load_config
from tfmp.data.stream import BatchShape
from tfmp.data.tokenizer import Vocabulary
from tfmp.engines import Runtime, open_engine
from tfmp.files import cache_root
from tfmp.hardware.nvml import GpuInfo, GpuQuery
from tfmp.training.kernel_choice import choose_kernels

# For one layer on each side.
LAUNCHES = {"attention_forward": 3, "attention_backward": 3, "add_norm_forward": 7, "add_norm_backward": 7}
LAUNCHES |= {"relu_forward": 2, "relu_backward": 2, "loss_and_gradient": 1}
MORE_LAUNCHES = {"bf16": {}, "fp8": {"quantize_both_ways": 17, "transpose_fp8": 15}}
T5 = ("model.norm_type=rms", "model.positions=relative", "model.bias=false", "model.scale_attention=false")
T5 += ("model.activation=gelu_tanh", "model.gated_ffn=true")
LONG = ("data.max_length=2048", "model.heads=8", "model.activation=gelu")
IN_BLOCKS = {"attention_forward": 0, "attention_backward": 0, "long_attention_forward": 3, "long_attention_backward": 3}
SMOOTH = {"relu_forward": 0, "relu_backward": 0, "smooth_forward": 2, "smooth_backward": 2}
SELF_IN_BLOCKS = {name: 2 if name.startswith("long") else 1 for name in IN_BLOCKS}
VARIANTS = {"": ((), {}), "t5": (T5, SELF_IN_BLOCKS | SMOOTH), "long": (LONG, IN_BLOCKS | SMOOTH)}
ROTARY = ("model.positions=rotary", "model.kv_heads=4")
TURNS = {"rotary_forward": 2}
VARIANTS |= {"rotary": (ROTARY, SELF_IN_BLOCKS | TURNS), "long_rotary": ((*LONG, *ROTARY), IN_BLOCKS | SMOOTH | TURNS)}
GEMMA = ("model=null", "model.type=causal_lm", "model.decoder_layers=2", "model.heads=4", "model.kv_heads=1")
GEMMA += ("model.head_size=256", "model.qk_norm=true", "model.output_norm=true", "model.window=512")
GEMMA += ("model.full_attention_layers=[1]", "data.max_length=4096")
OF_GEMMA = {"long_attention_forward": 2, "long_attention_backward": 2, "add_norm_forward": 9, "add_norm_backward": 9}
VARIANTS["gemma"] = (GEMMA, IN_BLOCKS | SMOOTH | TURNS | OF_GEMMA)
ADAPTERS = {"merge_adapter": 20, "adapter_products": 11, "add_norm_backward": 5}
VARIANTS["lora"] = (("train.lora.rank=16",), ADAPTERS)
VARIANTS["old_driver"] = ((), {})
EPILOGUES = {"relu_forward": 0, "relu_backward": 0, "relu_matmul": 4}
IN_FP8 = {"gemma": {"quantize_both_ways": 20, "transpose_fp8": 3}}
MOST_SHARED_BYTES = 99 * 2**10  # of a block, on sm_86


def lowered(backend, precision, capability, driver_cuda, *settings):
    config = load_config(["transformer_big.yml"], ["model.encoder_layers=1", "model.decoder_layers=1", *settings])
    gpu_query = GpuQuery([GpuInfo(0, "", "", capability, cores=132 * 128)], driver_cuda=driver_cuda)
    kernels = choose_kernels(config, Runtime(backend, "gpu", 1, precision, True, True), gpu_query)
    engine = open_engine(Runtime(backend, "cpu", 1, precision, True, True))
    from tfmp.tasks.seq2seq.task import Seq2SeqTask
    from tfmp.training.step import TrainingStep

    shape = BatchShape(2, 1, 16, config.data.max_length)
    step = TrainingStep(engine, Seq2SeqTask(config, engine.runtime, Vocabulary(1024, 1024, 1), None, shape, kernels))
    staged = step.stage(step.task.example_batch()).on_device
    if backend == "jax":
        traced = step.trainer.step_function(staged).trace(step.trainer._state, *staged)
        return traced.lower(lowering_platforms=("cuda",)).as_text()
    return step.trainer.whole_step.experimental_get_compiler_ir(staged[0][0], staged[1][0])("hlo")


def assemble_cached_kernels():
    """tfmp edits the PTX after Triton has assembled it, so this assembles the very text that the driver gets."""
    import triton

    for memo in (cache_root() / "kernels").glob("*.json"):
        ptx = json.loads(memo.read_text())["ptx"].replace("\\0A", "\n").replace('\\"', '"')
        with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
            print(ptx, file=file, flush=True)
            gpu = re.search(r"\.target (\w+)", ptx)[1]
            command = [triton.knobs.nvidia.ptxas_blackwell.path, f"--gpu-name={gpu}", "-o", "/dev/null"]
            subprocess.run([*command, file.name], check=True)


def compile_with_the_options_of_several_gpus(backend):
    """Some are experimental, and XLA refuses one that it no longer has."""
    from tfmp.engines.summing import OVERLAPPING

    if backend == "jax":
        import jax

        assert jax.jit(abs, compiler_options=OVERLAPPING)(-1.0) == 1
        return
    from tfmp.engines.tensorflow.strategies import ONLY_NCCL
    from tfmp.engines.tensorflow.xla_options import compiling_with

    with compiling_with(OVERLAPPING | ONLY_NCCL):
        pass


def main(backend, *cases):
    """A case is a precision and a compute capability, as in bf16:9.0, and may end in a variant, as in bf16:9.0:t5."""
    variants = ("bf16:9.0:t5", "bf16:8.0:long", "bf16:9.0:rotary", "bf16:8.0:long_rotary", "bf16:8.6:gemma")
    for case in cases or ("bf16:9.0", "fp8:9.0", "bf16:8.0", "bf16:8.6:lora", *variants):
        precision, capability, variant = f"{case}:".split(":")[:3]
        settings, changed_launches = VARIANTS[variant]
        changed_launches = changed_launches | (IN_FP8.get(variant, {}) if precision == "fp8" else {})
        driver_cuda = "12.0" if variant in ("old_driver", "t5", "lora") else "13.0"
        changed_launches |= EPILOGUES if capability == "9.0" and variant in ("", "rotary") else {}
        text = lowered(backend, precision, tuple(map(int, capability.split("."))), driver_cuda, *settings)
        launches = Counter(re.findall(r"__gpu\$xla\.gpu\.ptx.*?\{name = (?:\\22|\\?\")(\w+)", text))
        assert launches == Counter(LAUNCHES | MORE_LAUNCHES[precision] | changed_launches), launches
        shared = max(map(int, re.findall(r"shared_mem_bytes = (\d+)", text)))
        assert capability != "8.6" or shared <= MOST_SHARED_BYTES, shared
        # Or XLA could hand a kernel a transposed buffer.
        assert text.count("operand_layout") >= launches.total()
        print(f"{backend}, {case}: {launches.total()} launches")
    assemble_cached_kernels()
    compile_with_the_options_of_several_gpus(backend)


if __name__ == "__main__":
    main(*sys.argv[1:])

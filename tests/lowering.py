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
from tfmp.data.rows import empty_rows
from tfmp.data.tokenizer import Vocabulary
from tfmp.engines import Runtime, open_engine
from tfmp.files import cache_root
from tfmp.hardware.cards import Card, Survey
from tfmp.training.step.kernel_choice import choose_kernels

# For one layer on each side.
LAUNCHES = {"attention_forward": 3, "attention_backward": 3, "add_norm_forward": 7, "add_norm_backward": 7}
LAUNCHES["loss_and_gradient"] = 1
MORE_LAUNCHES = {"bf16": {"relu_forward": 2, "relu_backward": 2}, "fp8": {"quantize_both_ways": 33}}
T5 = ("model.norm_type=rms", "model.positions=relative", "model.bias=false", "model.scale_attention=false")


def lowered(backend, precision, capability, *settings):
    config = load_config(["transformer_big.yml"], ["model.encoder_layers=1", "model.decoder_layers=1", *settings])
    survey = Survey([Card(0, "", "", capability)], driver_cuda="13.0")
    kernels = choose_kernels(config, Runtime(backend, "gpu", 1, precision, True, True), survey)
    engine = open_engine(Runtime(backend, "cpu", 1, precision, True, True))
    from tfmp.training.step.program import TrainingStep

    step = TrainingStep(engine, config, Vocabulary(1024, 1024, 1), kernels)
    rows = empty_rows(2 * 16, config.data.max_length)
    (staged,) = step.trainer.stage([(rows.reshape(1, 2, 16, *rows.shape[1:]), step.program.scalars(1, 1))])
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
            card = re.search(r"\.target (\w+)", ptx)[1]
            command = [triton.knobs.nvidia.ptxas_blackwell.path, f"--gpu-name={card}", "-o", "/dev/null"]
            subprocess.run([*command, file.name], check=True)


def main(backend, *cases):
    """A case is a precision and a compute capability, as in bf16:9.0, and may end in :t5."""
    for precision, capability, *is_t5 in (case.split(":") for case in cases or ("bf16:9.0", "fp8:9.0", "bf16:8.0")):
        text = lowered(backend, precision, tuple(map(int, capability.split("."))), *(T5 if is_t5 else ()))
        launches = Counter(re.findall(r"__gpu\$xla\.gpu\.ptx.*?\{name = (?:\\22|\\?\")(\w+)", text))
        expected = LAUNCHES | MORE_LAUNCHES[precision]
        assert launches == {name: n for name, n in expected.items() if not (is_t5 and "attention" in name)}, launches
        # Or XLA could hand a kernel a transposed buffer.
        assert text.count("operand_layout") >= launches.total()
        print(f"{backend}, {precision}, compute capability {capability}: {launches.total()} launches")
    assemble_cached_kernels()


if __name__ == "__main__":
    main(*sys.argv[1:])

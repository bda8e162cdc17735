"""Ways to run tfmp from a test."""

import contextlib
import io
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tfmp.cli.main import main
from tfmp.config import load_config
from tfmp.data.tokenizer import Vocabulary

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
EXAMPLE_PLUGIN = ROOT / "examples" / "conv_plugin.py"
TINY = FIXTURES / "tiny.yml"
VOCABULARY = Vocabulary(101, 101, start_id=1)
NO_DROPOUT = ("model.dropout=0", "model.attention_dropout=0", "model.ffn_dropout=0")
LSTM = ("model.type=lstm", "model.ffn_size=null", "model.ffn_dropout=null")
ROTARY_GROUPED = ("model.positions=rotary", "model.heads=4", "model.kv_heads=2", "model.head_size=16")
T5 = (
    *("model.norm_type=rms", "model.positions=relative", "model.relative_buckets=8", "model.relative_max_distance=12"),
    *("model.bias=false", "model.head_size=6", "model.scale_attention=false", "model.scale_embeddings=false"),
)
FLAN_T5 = (*T5, "model.gated_ffn=true", "model.activation=gelu_tanh", "model.tie_embeddings=inputs")
CAUSAL_LM = ("model.type=causal_lm", "model.encoder_layers=null")
GEMMA = (*CAUSAL_LM, "model.qk_norm=true", "model.output_norm=true", "model.norm_offset=true", "model.kv_heads=1")
GEMMA += ("model.decoder_layers=2", "model.window=4", "model.full_attention_layers=[1]")
UNOPTIMIZED = "--xla_backend_optimization_level=0"  # tiny models spend their time compiling, and this saves a third
_TAKE_BACKEND = ("train", "check", "benchmark", "translate", "score", "evaluate", "export")


def tiny_config(*overrides):
    return load_config([TINY], overrides)


def tiny_arguments(model_dir, *overrides):
    return ["--config", TINY, "--model_dir", model_dir, *(part for entry in overrides for part in ("--set", entry))]


def serving_example(word):
    manual = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
    (example,) = (block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if word in block)
    return example


def events(model_dir, kind):
    lines = (Path(model_dir) / "metrics.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Cli:
    """Runs commands on one backend: in this process, which is quick, or in one of their own."""

    def __init__(self, backend):
        self.backend = backend

    def arguments(self, command, *rest):
        backend = ["--backend", self.backend] if command in _TAKE_BACKEND else []
        # Most tests are not about XLA, and TensorFlow starts twice as fast without it. `xla=null` puts it back.
        backend += ["--set", "xla=false"] if (command, self.backend) == ("train", "tensorflow") else []
        return [command, *backend, *map(str, rest)]

    def run(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main(self.arguments(*arguments))
            except SystemExit as stop:
                code = stop.code
        return Outcome(code, out.getvalue(), err.getvalue())

    def ok(self, *arguments):
        outcome = self.run(*arguments)
        assert outcome.code == 0, outcome.err
        return outcome

    def refused(self, *arguments, code=2):
        """The message."""
        outcome = self.run(*arguments)
        assert outcome.code == code, outcome.err
        return outcome.err

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "tfmp", *self.arguments(*arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=ROOT, encoding="utf-8", **pipes | options)

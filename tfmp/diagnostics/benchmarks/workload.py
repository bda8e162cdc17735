"""A training step and its batches, in a form that can be handed to another process."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfmp.checkpoints.run_directory import RunDirectory
from tfmp.checkpoints.trained import run_folder
from tfmp.config import Config
from tfmp.data.dataset import Dataset
from tfmp.data.identity import is_present
from tfmp.data.stream import BatchShape
from tfmp.data.synthetic import synthetic_dataset
from tfmp.data.token_cache import open_tokenized
from tfmp.data.tokenizer import Tokenizers, Vocabulary, given_tokenizer_paths, read_tokenizer_files
from tfmp.diagnostics.benchmarks.subject import Step
from tfmp.engines import Runtime
from tfmp.engines.base import Engine
from tfmp.precisions import PRECISIONS
from tfmp.tasks.seq2seq.base_model import with_new_tokens
from tfmp.tasks.seq2seq.inputs import prepare_training_data
from tfmp.tasks.seq2seq.tokenizer_choice import choose_tokenizers
from tfmp.training.kernel_choice import KernelChoice

if TYPE_CHECKING:
    from tfmp.tasks.seq2seq.task import Seq2SeqTask

_LARGEST_ON_CPU = 4096  # a host that runs out of memory kills the process, so it is not probed for its limit


@dataclass(frozen=True)
class Workload:
    config: Config
    runtime: Runtime
    vocabulary: Vocabulary
    cache_folder: Path | None  # None for generated sentences
    shape: BatchShape
    kernels: KernelChoice = field(default_factory=KernelChoice)  # the reference, until others have been verified

    @classmethod
    def of(
        cls, config: Config, runtime: Runtime, vocabulary: Vocabulary, folder: Path | None, workers: int = 1
    ) -> "Workload":
        """One worker's share of an update. With `batch_tokens: auto`, in the largest shape that autotune would try."""
        train, width, replicas = config.train, config.data.max_length, runtime.replicas * workers
        if isinstance(train.batch_tokens, int):
            tokens = train.batch_tokens
        else:
            tokens = width * -(-((train.effective_batch_tokens or width) // width) // replicas)
        shape = BatchShape.plan(tokens, train.effective_batch_tokens, replicas, width)
        return cls(config, runtime, vocabulary, folder, replace(shape, replicas=runtime.replicas))

    @property
    def memory_remedy(self) -> str:
        return self.shape.memory_remedy

    def task(self, dataset: Dataset) -> "Seq2SeqTask":
        """Imports Keras."""
        from tfmp.tasks.seq2seq.task import Seq2SeqTask

        return Seq2SeqTask(self.config, self.runtime, self.vocabulary, dataset, self.shape, self.kernels)

    def start(self, engine: Engine) -> Step:
        from tfmp.diagnostics.benchmarks.task_step import TaskStep

        endless = self.config.train.model_copy(update={"max_epochs": None})
        timed = replace(self, config=self.config.model_copy(update={"train": endless}), runtime=engine.runtime)
        return TaskStep(engine, timed.task(self.dataset()))

    def dataset(self) -> Dataset:
        is_joined, vocabulary = self.config.model.is_decoder_only, self.vocabulary
        if self.cache_folder:
            return Dataset(open_tokenized(self.cache_folder), self.config.data, is_joined=is_joined)
        return synthetic_dataset(min(vocabulary.source_size, vocabulary.target_size), self.shape.width, is_joined)

    def with_precision(self, precision: str) -> "Workload":
        """With the reference kernels. fp32 is true fp32, in its sum across replicas too."""
        changes: dict[str, Any] = {"kernels": "auto"} if not PRECISIONS[precision].is_mixed else {}
        changes |= {"reduce_in_16_bits": False} if precision == "fp32" else {}
        config = self.config.model_copy(update={"train": self.config.train.model_copy(update=changes)})
        return replace(self, config=config, runtime=self.runtime.with_precision(precision), kernels=KernelChoice())

    def sizes(self) -> list["Workload"]:
        """This, and then the same update in ever smaller micro-batches."""
        sizes = [self]
        while smaller := sizes[-1].with_smaller_micro_batches():
            sizes.append(smaller)
        return sizes

    def auto_sizes(self) -> list["Workload"]:
        """Those that `batch_tokens: auto` may take."""
        sizes, is_gpu = self.sizes(), self.runtime.device == "gpu"
        largest = _LARGEST_ON_CPU // 2 if self.config.train.rdrop_weight else _LARGEST_ON_CPU
        return [size for size in sizes if is_gpu or size.shape.batch_tokens <= largest] or sizes[-1:]

    def with_smaller_micro_batches(self) -> "Workload | None":
        """The same rows an update, or up to one more a micro-batch where they do not divide well."""
        shape = self.shape
        rows = shape.rows * shape.micro_batches
        if shape.rows == 1:
            return None
        divisors = (count for count in range(shape.rows // 2, shape.rows // 4, -1) if rows % count == 0)
        smaller = next(divisors, -(-shape.rows // 2))
        return replace(self, shape=replace(shape, micro_batches=-(-rows // smaller), rows=smaller))


def workload_without_downloads(config: Config, runtime: Runtime) -> tuple[Workload, str]:
    """On the config's corpus if all of it is here, else on generated sentences; and which of the two."""
    data = config.data
    if data.train and all(is_present(corpus, data) for corpus in data.train):
        tokenizers = choose_tokenizers(config)
        folder = prepare_training_data(config, tokenizers).cache_folder
        return Workload.of(
            with_new_tokens(config, tokenizers), runtime, tokenizers.vocabulary, folder
        ), "the config's corpus"
    vocabulary = expected_vocabulary(config)
    reason = "the config's corpus is not on this machine" if data.train else "the config names no corpus"
    return Workload.of(config, runtime, vocabulary, None), f"generated sentences of news length, since {reason}"


def expected_vocabulary(config: Config) -> Vocabulary:
    """As far as it can be known without reading the corpus."""
    data = config.data
    if config.model_dir and RunDirectory(config.model_dir).steps():
        return RunDirectory(config.model_dir).read_tokenizers(data.source_end_token).vocabulary
    if given := given_tokenizer_paths(data):
        return Tokenizers(read_tokenizer_files(given), data.source_end_token).vocabulary
    if config.train.init_from:
        return RunDirectory(run_folder(config.train.init_from)).read_tokenizers(data.source_end_token).vocabulary
    return Vocabulary(data.vocab_size, data.vocab_size, start_id=1)

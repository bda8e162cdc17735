"""Finds a model's folder, downloading only the files that are needed."""

import os
import re
from pathlib import Path

from tfmp.checkpoints.manifest import Origin
from tfmp.errors import InputError

SETTINGS = ("config.json", "generation_config.json")
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "spiece.model"),
    *("vocab.json", "target_vocab.json", "source.spm", "target.spm", "merges.txt", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json"),
)
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin")


class ModelSource:
    """A folder if there is one of that name, and else a name on the Hugging Face hub."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on ~nobody)
        self._is_local = bool(name) and self._folder.is_dir()
        if self._is_local and revision:
            raise InputError(f"--revision picks a version on the hub, and {name} is a folder. Leave it out.")
        if not self._is_local and (self._folder.is_file() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)):
            raise InputError(
                f"--model {name} is no folder, and no name on the hub. Give the folder that holds config.json, "
                "or a name such as Helsinki-NLP/opus-mt-en-de."
            )

    @property
    def origin(self) -> Origin:
        return Origin(name=str(self._folder.resolve()) if self._is_local else self._name, revision=self._revision)

    def folder_with(self, patterns: tuple[str, ...]) -> Path:
        """Holds those of the files that the model has."""
        if self._is_local:
            return self._folder
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self._name, revision=self._revision, allow_patterns=list(patterns)))
        except Exception as error:  # its kinds differ between releases of huggingface_hub and of its HTTP client
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"There is no folder {self._name}, and the hub did not give a model of that name ({cause}). Check the "
                "name and the network. For a private model, set HF_TOKEN."
            ) from error

    def folder_with_weights(self) -> Path:
        folder = self.folder_with(TOKENIZER + SAFETENSORS)
        return folder if any((folder / name).exists() for name in SAFETENSORS[:2]) else self.folder_with(PICKLES)

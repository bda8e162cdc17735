"""The user's function that builds a Keras model and a batch, in a form that another process can call."""

import importlib.machinery
import importlib.util
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from tfmp.errors import InputError, TfmpError

_MODULE_NAME = "tfmp_own_model"
_OURS = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class ModelFunction:
    """Nothing of the user's is loaded until `load`, since importing it may import Keras."""

    name: str
    file: Path | None = None
    pickled: bytes = b""
    import_path: list[str] = field(default_factory=list)

    @classmethod
    def in_file(cls, text: str) -> "ModelFunction":
        file, _, name = text.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"--model is {text!r}. Give a file and a function in it, as in --model net.py:build.")
        if not (path := Path(file).expanduser().absolute()).is_file():
            raise InputError(f"--model names {file}, and there is no such file. Check the path.")
        return cls(name, path, import_path=[str(path.parent), str(Path.cwd())])

    @classmethod
    def of(cls, function: "Callable[[], Any] | str") -> "ModelFunction":
        if isinstance(function, str):
            return cls.in_file(function)
        if not callable(function) or hasattr(function, "train_on_batch"):
            raise InputError(
                f"`build` is a {type(function).__name__}. Pass a function that returns (model, batch), as the model "
                "must be built anew in each precision."
            )
        name = getattr(function, "__name__", "build")
        try:
            with _by_value_unless_importable(function):
                return cls(
                    name, pickled=cloudpickle.dumps(function), import_path=[str(Path(p).absolute()) for p in sys.path]
                )
        except Exception as error:  # an object may refuse with anything
            raise InputError(
                f"`{name}` cannot be sent to another process: {type(error).__name__}: {error}. "
                "Have it make or load what it needs itself, rather than use an outer variable."
            ) from error

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.file else f"`{self.name}`"

    def load(self) -> Callable[[], Any]:
        sys.path[:0] = self.import_path
        if self.file is None:
            with self.quoting("cannot be loaded in another process"):
                return pickle.loads(self.pickled)
        loader = importlib.machinery.SourceFileLoader(_MODULE_NAME, str(self.file))
        spec = importlib.util.spec_from_loader(_MODULE_NAME, loader)
        assert spec is not None
        module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
        sys.argv = [str(self.file)]
        with self.quoting("cannot be imported"):
            loader.exec_module(module)
        if not callable(function := getattr(module, self.name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == _MODULE_NAME]
            raise InputError(
                f"{self.file} has no function {self.name}. Name one that it has: {', '.join(own) or 'none'}."
            )
        return function

    @contextmanager
    def quoting(self, what: str, is_not_theirs: Callable[[Exception], bool] = lambda _: False) -> Iterator[None]:
        """Turns a failure of the user's code into a message, with the last line of theirs that it passed through."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, Exception) and (isinstance(error, TfmpError | MemoryError) or is_not_theirs(error)):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [f for f in frames if not (f.filename.startswith((_OURS, "<frozen")) or "-packages" in f.filename)]
            place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
            raise InputError(f"{self} {what}{place}: {type(error).__name__}: {str(error).strip()[:1500]}") from error


@contextmanager
def _by_value_unless_importable(function: Any) -> Iterator[None]:
    """cloudpickle sends only the name of a module's function, which fails for a module that was loaded by its path."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = module.__name__.partition(".")[0] if module else "__main__"
    if name == "__main__" or importlib.machinery.PathFinder.find_spec(name):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)

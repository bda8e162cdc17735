"""A user's function, or their callbacks, in a form that another process can load."""

import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from tfmp.errors import InputError
from tfmp.foreign_code import pickled, quoting, run_file

_MODULE_NAME = "tfmp_own_model"
_EXAMPLES = {"model": "net.py:build", "data": "net.py:batches"}


@dataclass(frozen=True)
class UserCode:
    """Nothing of the user's is loaded until `load`, since importing it may import Keras."""

    name: str
    file: Path | None = None
    pickled: bytes = b""
    import_path: list[str] = field(default_factory=list)

    @classmethod
    def in_file(cls, text: str, role: str = "model") -> "UserCode":
        file, _, name = text.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(
                f"--{role} is {text!r}. Give a file and a function in it, as in --{role} {_EXAMPLES[role]}."
            )
        if not (path := Path(file).expanduser().absolute()).is_file():
            raise InputError(f"--{role} names {file}, and there is no such file. Check the path.")
        return cls(name, path, import_path=[str(path.parent), str(Path.cwd())])

    @classmethod
    def of(cls, function: "Callable[..., Any] | str", role: str = "model") -> "UserCode":
        if isinstance(function, str):
            return cls.in_file(function, role)
        if role == "data" and not callable(function):
            raise InputError(
                f"`data` is a {type(function).__name__}. Pass a function that takes the split, 'train' or 'eval', "
                "and returns its batches."
            )
        if not callable(function) or hasattr(function, "train_on_batch"):
            raise InputError(
                f"`build` is a {type(function).__name__}. Pass a function that returns (model, batch), as the model "
                "must be built anew in each precision."
            )
        return cls.of_objects(getattr(function, "__name__", role), function, [function])

    @classmethod
    def of_objects(cls, name: str, value: Any, defined_by: Sequence[Any]) -> "UserCode":
        try:
            return cls(name, None, pickled(value, defined_by), [str(Path(p).absolute()) for p in sys.path])
        except Exception as error:  # an object may refuse with anything
            raise InputError(
                f"`{name}` cannot be sent to another process: {type(error).__name__}: {error}. "
                "Have it make or load what it needs itself, rather than use an outer variable."
            ) from error

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.file else f"`{self.name}`"

    def load(self, modules: dict[Path, ModuleType] | None = None) -> Any:
        """`modules` are the files that have been run for other functions, so that each runs once."""
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        if self.file is None:
            with self.quoting("cannot be loaded in another process"):
                return pickle.loads(self.pickled)
        modules = {} if modules is None else modules
        if self.file not in modules:
            sys.argv = [str(self.file)]
            with self.quoting("cannot be imported"):
                modules[self.file] = run_file(self.file, _MODULE_NAME + "_" * len(modules))
        module = modules[self.file]
        if not callable(function := getattr(module, self.name, None)):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise InputError(
                f"{self.file} has no function {self.name}. Name one that it has: {', '.join(own) or 'none'}."
            )
        return function

    def quoting(self, what: str, lets_through: Callable[[Any], bool] = lambda _: False) -> AbstractContextManager[None]:
        return quoting(f"{self} {what}", lets_through)

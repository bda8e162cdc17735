"""The registry of model families, and the plugins that add to it."""

import copyreg
import importlib
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from tfmp.config.model import DEFAULT_FAMILY, ModelConfig
from tfmp.errors import InputError
from tfmp.files import digest_of, file_sha256
from tfmp.foreign_code import pickled, quoting, run_file
from tfmp.logs import log

# By name, as `tfmp.models` lies above this package. None of these modules loads a framework.
BUILT_IN = {
    "transformer": "tfmp.models.transformer.config:Transformer",
    "lstm": "tfmp.models.lstm.config:LSTM",
    "causal_lm": "tfmp.models.causal_lm.config:CausalLM",
}
ENTRY_POINTS = "tfmp.plugins"


Family = TypeVar("Family", bound=type[ModelConfig])


@dataclass(frozen=True)
class _Plugin:
    family: type[ModelConfig]
    code: str  # a digest of its file


_plugins: dict[str, _Plugin] = {}
_imported_files: dict[str, Path] = {}  # by the module's name
_files: ContextVar[tuple[Path, ...]] = ContextVar("plugin_files", default=())
_before_import: ContextVar[Callable[[], object] | None] = ContextVar("before_plugin_import", default=None)


def register_model(name: str) -> Callable[[Family], Family]:
    """Makes a subclass of `tfmp.models.ModelConfig`, such as one of `tfmp.models.Transformer`, a `model.type`."""
    if not isinstance(name, str) or not name.strip():
        raise InputError('`register_model` takes the model\'s name. Write @tfmp.register_model("my_model").')

    def register(family: Family) -> Family:
        if not (isinstance(family, type) and issubclass(family, ModelConfig)):
            raise InputError(
                f"The model {name!r} is no model family. Subclass tfmp.models.Transformer or tfmp.models.ModelConfig."
            )
        for method in ("encoder_layer", "decoder_layer"):
            if getattr(family, method) is getattr(ModelConfig, method):
                raise InputError(f"The model {name!r} has no `{method}`. Add it, to return a layer's blocks.")
        # A notebook's cell may run again.
        if name in BUILT_IN or (name in _plugins and _full_name(_plugins[name].family) != _full_name(family)):
            owner = "tfmp" if name in BUILT_IN else _full_name(_plugins[name].family)
            raise InputError(f"The model name {name!r} is taken by {owner}. Give {family.__name__} another.")
        file = Path(getattr(sys.modules.get(family.__module__), "__file__", None) or "")
        _add(name, family, file_sha256(file) if file.is_file() else uuid.uuid4().hex)
        return family

    return register


def _add(name: str, family: type[ModelConfig], code: str) -> None:
    """A plugin is pickled along with its config, and so reaches every child process that is given one."""
    _plugins[name] = _Plugin(family, code)
    copyreg.pickle(family, lambda model: (_unpickled, (model.type, _packed(model.type)), model.__getstate__()))


def has_loaded_plugins() -> bool:
    return bool(_plugins or _imported_files)


def model_types() -> list[str]:
    """Those known so far. Entry points are loaded only once a name is missing."""
    return sorted([*BUILT_IN, *_plugins])


def find_family(name: str) -> type[ModelConfig]:
    """The name only picks among the plugins that the user gave or installed. It never says what to import."""
    for file in _files.get():
        import_plugin(file)
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name].partition(":")
        return getattr(importlib.import_module(module), attribute)
    if name not in _plugins:
        _load_entry_points(name)
    if name not in _plugins:
        raise UnknownModelError(
            f"`model.type` is {name!r:.80}. Use one of: {', '.join(model_types())}. Or provide the plugin that "
            "registers that model: pass --plugin FILE.py, install its package, or in Python import its module first."
        )
    return _plugins[name].family


class UnknownModelError(InputError):
    """No family has that name."""


def family_of(section: Any) -> type[ModelConfig]:
    """For a `model` section that is not yet validated."""
    name = section.get("type") if isinstance(section, Mapping) else None
    return find_family(name if isinstance(name, str) else DEFAULT_FAMILY)


def stored_model(keys: Mapping[str, Any]) -> ModelConfig:
    """From a checkpoint or an export. A key that was added since takes its default."""
    family = family_of(keys)
    try:
        return family.model_validate({name: value for name, value in keys.items() if name not in family.retired_keys})
    except ValidationError as error:
        problems = "; ".join(f"`model.{'.'.join(map(str, each['loc']))}`: {each['msg']}" for each in error.errors())
        raise InputError(
            f"The stored model does not suit today's {keys.get('type')!r} ({problems}). Use the release of tfmp, and "
            "of any plugin, that trained it."
        ) from error


def code_digest(model: ModelConfig) -> str | None:
    """So that what was measured of a plugin is forgotten once its file changes."""
    return None if model.type in BUILT_IN else _plugins[model.type].code


@contextmanager
def plugin_scope(before_import: Callable[[], object], files: Sequence[Path] = ()) -> Iterator[None]:
    """Within it, the first look for a family imports `files`.

    A plugin imports Keras, which then keeps its backend. So `before_import` is called first, to choose that.
    """
    for file in files:
        if not file.is_file():
            raise InputError(f"--plugin names {file}, and there is no such file. Check the path.")
    outer = _files.set((*_files.get(), *(file.resolve() for file in files))), _before_import.set(before_import)
    try:
        yield
    finally:
        _files.reset(outer[0])
        _before_import.reset(outer[1])


def import_plugin(file: Path) -> None:
    """Once for each absolute path. Modules beside the file can be imported from it."""
    name = f"tfmp_plugin_{digest_of(str(file))[:8]}"
    if name in _imported_files:
        return
    _prepare_import()
    sys.path.append(str(file.parent))
    _imported_files[name] = file
    try:
        with quoting(f"The plugin {file} cannot be imported"):
            run_file(file, name)
    except BaseException:
        del _imported_files[name]
        raise


def _prepare_import() -> None:
    if prepare := _before_import.get():
        prepare()


def _load_entry_points(wanted: str) -> None:
    """Until one registers that model. Another package's broken plugin is no reason to stop."""
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name != wanted):
        _prepare_import()
        try:
            with quoting(f"The installed plugin {entry.name} ({entry.value}) cannot be imported"):
                entry.load()
        except InputError as error:
            log.warning(str(error))
        if wanted in _plugins:
            return


def _full_name(family: type) -> str:
    return f"{_imported_files.get(family.__module__, family.__module__)}:{family.__qualname__}"


class _Packed(NamedTuple):
    source: Path | bytes  # a file to import, or the pickled class
    import_path: list[str]
    code: str


def _packed(name: str) -> _Packed:
    plugin, import_path = _plugins[name], [str(Path(folder).absolute()) for folder in sys.path]
    if file := _imported_files.get(plugin.family.__module__):
        return _Packed(file, import_path, plugin.code)
    with quoting(f"The model {name!r} cannot be sent to another process. Move it to a module of its own. It failed"):
        return _Packed(pickled(plugin.family, [plugin.family]), import_path, plugin.code)


def _unpickled(name: str, packed: _Packed) -> ModelConfig:
    """The parent process has set KERAS_BACKEND."""
    if name not in _plugins:
        sys.path += [folder for folder in packed.import_path if folder not in sys.path]
        if isinstance(packed.source, Path):
            import_plugin(packed.source)
        else:
            with quoting(f"The model {name!r} cannot be loaded in another process"):
                _add(name, pickle.loads(packed.source), packed.code)
    family = find_family(name)
    return family.__new__(family)

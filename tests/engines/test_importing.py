import gc
import sys

import pytest

from tfmp.engines.importing import import_quickly

LIBRARY = """
import gc
is_collecting = gc.isenabled()
try:
    import optional_extra
except ImportError:
    optional_extra = None
"""


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    (tmp_path / "large_library.py").write_text(LIBRARY)
    (tmp_path / "optional_extra.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    gc.unfreeze()
    for name in ("large_library", "optional_extra"):
        sys.modules.pop(name, None)


def test_a_package_is_hidden_only_while_the_library_loads():
    import_quickly("large_library", without=["optional_extra"])
    library = sys.modules["large_library"]
    assert (library.optional_extra, library.is_collecting, gc.isenabled()) == (None, False, True)
    assert __import__("optional_extra").__name__ == "optional_extra"


def test_a_package_that_is_loaded_already_stays():
    loaded = __import__("optional_extra")
    import_quickly("large_library", without=["optional_extra"])
    assert sys.modules["large_library"].optional_extra is sys.modules["optional_extra"] is loaded


def test_a_failed_import_leaves_nothing_hidden():
    with pytest.raises(ImportError):
        import_quickly("no_such_library", without=["optional_extra"])
    assert "optional_extra" not in sys.modules and gc.isenabled()

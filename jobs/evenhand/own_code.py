"""Loads users' own classes, sends them to the executors, and says where they went wrong."""

import inspect
import io
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from evenhand.errors import EvenhandError, InputError

NAME = re.compile(r"([^\W\d]\w*(?:\.[^\W\d]\w*)*):([^\W\d]\w*)")
_LIBRARIES = (
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent),
    "<frozen",
)

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)
# The modules that were found beside a pipeline file, and the folder of each.
_beside: dict[str, Path] = {}


class OwnCodeError(InputError):
    """A user's class is at fault. The message names its file and line."""


@contextmanager
def code_beside(folder: Path) -> Iterator[None]:
    """Within this, `module:Name` is looked for in `folder` before the installed packages."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def load_class(name: str, base: type) -> type:
    """The subclass of `base` that `module:Name` names."""
    module_name, _, class_name = name.partition(":")
    try:
        module = _imported(module_name, _folder.get())
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise _blame(error, name) from None
        file = f"{module_name.replace('.', '/')}.py"
        raise OwnCodeError(
            f"{name}: there is no {(_folder.get() or Path()) / file}, and no installed module "
            f"{module_name}."
        ) from None
    except (Exception, SystemExit) as error:
        raise _blame(error, name) from None
    found = getattr(module, class_name, None)
    if not isinstance(found, type):
        raise OwnCodeError(f"{name}: {module.__file__ or module_name} has no class {class_name}.")
    if not issubclass(found, base):
        raise complaint(found, f"it must be a subclass of evenhand.protocols.{base.__name__}")
    if missing := getattr(found, "__abstractmethods__", None):
        raise complaint(found, f"it needs a method {', '.join(sorted(missing))}")
    return found


def ship(kind: type) -> None:
    """Has Spark send the class's code along with it, so the executors need not have its files."""
    from pyspark import cloudpickle

    for name in {kind.__module__.partition(".")[0], *_beside} & sys.modules.keys():
        cloudpickle.register_pickle_by_value(sys.modules[name])


def require_sendable(result: object, maker: object) -> None:
    """Raises, naming the method that made it, unless Spark can send `result` to the executors."""
    from pyspark import cloudpickle

    class Probe(cloudpickle.CloudPickler):
        def reducer_override(self, part: Any) -> Any:
            # Such a function is pickled by name, which means nothing without its file.
            if hasattr(type(part), "cache_info") and part.__module__.partition(".")[0] in _beside:
                raise TypeError(f"{part.__name__} is wrapped in functools' cache")
            return super().reducer_override(part)

    try:
        # Arrays go to the callback, so they are not copied.
        Probe(io.BytesIO(), protocol=5, buffer_callback=lambda _: None).dump(result)
    except Exception as error:
        fault = f"what it returns cannot be sent to the executors ({_first_line(error)})"
        raise complaint(maker, fault) from None


@contextmanager
def blaming(kind: type, but: type[Exception] = EvenhandError) -> Iterator[None]:
    """Turns any exception inside the block into a sentence with the user's file and line.

    Evenhand's own errors pass through, and so do those of the kind `but`.
    """
    try:
        yield
    except (EvenhandError, but):
        raise
    except (Exception, SystemExit) as error:
        # A job that the class started may have failed for the cluster's reasons, and is retried.
        if type(error).__module__.startswith("py4j"):
            raise
        raise _blame(error, kind.__name__, _file_of(kind)) from None


def complaint(culprit: object, fault: str) -> OwnCodeError:
    """An error that blames a user's class, function or method, and says where it is defined."""
    name = getattr(culprit, "__qualname__", type(culprit).__name__).replace(".<locals>", "")
    if code := getattr(culprit, "__code__", None):
        return OwnCodeError(f"{code.co_filename}, line {code.co_firstlineno}: {name}: {fault}.")
    kind = culprit if isinstance(culprit, type) else type(culprit)
    try:
        place = f"{_file_of(kind)}, line {inspect.getsourcelines(kind)[1]}"
    except (OSError, TypeError):
        place = kind.__module__
    return OwnCodeError(f"{place}: {name}: {fault}.")


def _imported(name: str, folder: Path | None) -> ModuleType:
    """Imports a module, looking in `folder` first. The folder does not stay on `sys.path`."""
    if folder is None:
        return import_module(name)
    # Another pipeline's folder may have had modules of the same names.
    for other in [other for other, place in _beside.items() if place != folder]:
        if _is_in(other, folder) or other == name.partition(".")[0]:
            for loaded in [each for each in sys.modules if each.partition(".")[0] == other]:
                del sys.modules[loaded]
            del _beside[other]
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    invalidate_caches()
    try:
        return import_module(name)
    finally:
        _beside.update({x: folder for x in sys.modules.keys() - known if _came_from(x, folder)})
        sys.path.remove(str(folder))


def _came_from(name: str, folder: Path) -> bool:
    """Whether a loaded module is a file or a subfolder of `folder`, with `__init__.py` or not."""
    spec = getattr(sys.modules[name], "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(folder / f"{name}.py") in places or str(folder / name) in places


def _is_in(module: str, folder: Path) -> bool:
    return (folder / f"{module}.py").is_file() or (folder / module / "__init__.py").is_file()


def _file_of(kind: type) -> str | None:
    """The file that defines a class. On an executor, only its methods' code still knows that."""
    codes = (getattr(member, "__code__", None) for member in vars(kind).values())
    files = (code.co_filename for code in codes if code and not code.co_filename.startswith("<"))
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or next(files, None)


def _blame(error: BaseException, name: str, file: str | None = None) -> OwnCodeError:
    """An error that names the last line of the user's code that the exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    # Compiled libraries add frames with paths of their own, such as pyarrow/table.pxi.
    places = [(x.filename, x.lineno) for x in frames if not x.filename.endswith((".pxi", ".pyx"))]
    cause = _first_line(error)
    if isinstance(error, SyntaxError) and error.filename:
        places, cause = [(error.filename, error.lineno)], _first_line(error.msg)
    own = [place for place in places if place[0] == file or not place[0].startswith(_LIBRARIES)]
    where = "{}, line {}".format(*(own or places)[-1])
    return OwnCodeError(f"{where}: {name} raised {type(error).__name__}{cause and ': '}{cause}.")


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0].rstrip(".")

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

CLASS_NAME_PATTERN = re.compile(r"([^\W\d]\w*(?:\.[^\W\d]\w*)*):([^\W\d]\w*)")
_LIBRARIES = (
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent),
    "<frozen",
)

_search_folder: ContextVar[Path | None] = ContextVar("folder", default=None)
# The modules that were found beside a pipeline file, and the folder of each.
_local_modules: dict[str, Path] = {}


class OwnCodeError(InputError):
    """A user's class is at fault. The message names its file and line."""


@contextmanager
def searching_folder(folder: Path) -> Iterator[None]:
    """Within this, `module:Name` is looked for in `folder` before the installed packages."""
    token = _search_folder.set(folder)
    try:
        yield
    finally:
        _search_folder.reset(token)


def load_class(name: str, base: type) -> type:
    """Imports the class that `module:Name` names. It must be a concrete subclass of `base`."""
    module_name, _, class_name = name.partition(":")
    try:
        module = _import_from(module_name, _search_folder.get())
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise _located_error(error, name) from None
        file = (_search_folder.get() or Path()) / f"{module_name.replace('.', '/')}.py"
        raise OwnCodeError(
            f"{name}: there is no {file}, and no installed module {module_name}."
        ) from None
    except (Exception, SystemExit) as error:
        raise _located_error(error, name) from None
    loaded = getattr(module, class_name, None)
    if not isinstance(loaded, type):
        raise OwnCodeError(f"{name}: {module.__file__ or module_name} has no class {class_name}.")
    if not issubclass(loaded, base):
        raise error_about(loaded, f"it must be a subclass of evenhand.protocols.{base.__name__}")
    if missing := getattr(loaded, "__abstractmethods__", None):
        raise error_about(loaded, f"it needs a method {', '.join(sorted(missing))}")
    return loaded


def send_with_its_code(user_class: type) -> None:
    """Has Spark send the class's code along with it, so the executors need not have its files."""
    from pyspark import cloudpickle

    for name in {user_class.__module__.partition(".")[0], *_local_modules} & sys.modules.keys():
        cloudpickle.register_pickle_by_value(sys.modules[name])


def require_sendable(result: object, method: object) -> None:
    """Raises, naming the method that made it, unless Spark can send `result` to the executors."""
    from pyspark import cloudpickle

    class Probe(cloudpickle.CloudPickler):
        def reducer_override(self, part: Any) -> Any:
            # Such a function is pickled by name, which means nothing without its file.
            if (
                hasattr(type(part), "cache_info")
                and part.__module__.partition(".")[0] in _local_modules
            ):
                raise TypeError(f"{part.__name__} is wrapped in functools' cache")
            return super().reducer_override(part)

    try:
        # Arrays go to the callback, so they are not copied.
        Probe(io.BytesIO(), protocol=5, buffer_callback=lambda _: None).dump(result)
    except Exception as error:
        fault = f"what it returns cannot be sent to the executors ({_first_line(error)})"
        raise error_about(method, fault) from None


@contextmanager
def locating_errors(user_class: type, but: type[Exception] = EvenhandError) -> Iterator[None]:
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
        raise _located_error(error, user_class.__name__, _file_of(user_class)) from None


def error_about(code_object: object, fault: str) -> OwnCodeError:
    """Returns an error about a user's class, function or method, with its file and line."""
    name = getattr(code_object, "__qualname__", type(code_object).__name__).replace(".<locals>", "")
    if code := getattr(code_object, "__code__", None):
        return OwnCodeError(f"{code.co_filename}, line {code.co_firstlineno}: {name}: {fault}.")
    kind = code_object if isinstance(code_object, type) else type(code_object)
    try:
        place = f"{_file_of(kind)}, line {inspect.getsourcelines(kind)[1]}"
    except (OSError, TypeError):
        place = kind.__module__
    return OwnCodeError(f"{place}: {name}: {fault}.")


def _import_from(name: str, folder: Path | None) -> ModuleType:
    """Imports a module, looking in `folder` first. The folder does not stay on `sys.path`."""
    if folder is None:
        return import_module(name)
    # Another pipeline's folder may have had modules of the same names.
    for other in [other for other, place in _local_modules.items() if place != folder]:
        if _is_in(other, folder) or other == name.partition(".")[0]:
            for loaded in [each for each in sys.modules if each.partition(".")[0] == other]:
                del sys.modules[loaded]
            del _local_modules[other]
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    invalidate_caches()
    try:
        return import_module(name)
    finally:
        _local_modules.update(
            {x: folder for x in sys.modules.keys() - known if _came_from(x, folder)}
        )
        sys.path.remove(str(folder))


def _came_from(name: str, folder: Path) -> bool:
    """Whether a loaded module is a file or a subfolder of `folder`, with `__init__.py` or not."""
    spec = getattr(sys.modules[name], "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(folder / f"{name}.py") in places or str(folder / name) in places


def _is_in(module: str, folder: Path) -> bool:
    return (folder / f"{module}.py").is_file() or (folder / module / "__init__.py").is_file()


def _file_of(user_class: type) -> str | None:
    """The file that defines a class. On an executor, only its methods' code still knows that."""
    codes = (getattr(member, "__code__", None) for member in vars(user_class).values())
    files = (code.co_filename for code in codes if code and not code.co_filename.startswith("<"))
    return getattr(sys.modules.get(user_class.__module__), "__file__", None) or next(files, None)


def _located_error(error: BaseException, name: str, file: str | None = None) -> OwnCodeError:
    """Returns an error that names the last line of the user's code in the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    # Compiled libraries add frames with paths of their own, such as pyarrow/table.pxi.
    places = [(x.filename, x.lineno) for x in frames if not x.filename.endswith((".pxi", ".pyx"))]
    cause = _first_line(error)
    if isinstance(error, SyntaxError) and error.filename:
        places, cause = [(error.filename, error.lineno)], _first_line(error.msg)
    users_places = [
        place for place in places if place[0] == file or not place[0].startswith(_LIBRARIES)
    ]
    where = "{}, line {}".format(*(users_places or places)[-1])
    return OwnCodeError(f"{where}: {name} raised {type(error).__name__}{cause and ': '}{cause}.")


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0].rstrip(".")

"""The first code that execd's Python runs. `staging` compiles it with the modules put in.

Finding and opening some twenty modules, and importing `os`, would be a third of Python's start.
So the modules come from this one file, and `os` is at first only what the interpreter has built in.
"""

import gc
import marshal
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_Module = type(sys)
_Spec: "Any" = sys.modules["_frozen_importlib"].ModuleSpec


class _Bundle:
    def __init__(self, modules: "dict[str, tuple[bool, bytes]]") -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: object) -> "Any":
        if name not in self._modules:
            return None
        spec = _Spec(name, self)
        if self._modules[name][0]:  # The modules that are needed only later are files.
            spec.submodule_search_locations = [f"{sys.path[0]}/{name.replace('.', '/')}"]
        return spec

    def create_module(self, _: object) -> None:
        pass

    def exec_module(self, module: "Any") -> None:
        exec(marshal.loads(self._modules.pop(module.__name__)[1]), vars(module))


def _light_os() -> "Any":
    light = _Module("os")

    def the_rest(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules["os"] is light:
            del sys.modules["os"]
        return getattr(__import__("os"), name)

    def fsencode(path: str | bytes) -> bytes:
        return path.encode("utf-8", "surrogateescape") if isinstance(path, str) else path

    vars(light).update({k: v for k, v in vars(posix).items() if k != "environ" and "__" not in k})
    vars(light).update(__getattr__=the_rest, fsencode=fsencode, devnull="/dev/null")
    return light


def boot(modules: "dict[str, tuple[bool, bytes]]") -> None:
    gc.disable()  # Nothing made while importing is garbage.
    sys.meta_path.insert(0, _Bundle(modules))
    light = sys.modules["os"] = _light_os()
    light.path = __import__("posixpath")
    main = __import__("pinfold.execd.main", fromlist=["main"]).main
    gc.freeze()
    gc.enable()
    main()

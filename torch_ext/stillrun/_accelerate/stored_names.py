"""Lets the pickle of an accelerated module open after the classes that it names have moved."""

import sys
from importlib import import_module
from types import ModuleType

# By the module that the pickles of commit a7eb058 name: the class, and where it is now.
MOVED = {
    "stillrun._call": ("Call", "stillrun._support.call", "Call"),
    "stillrun._precision": ("Request", "stillrun._weights.quantization", "Quantization"),
    "stillrun._accelerate.sampling": ("Processors", "stillrun._compat.sampling", "Processors"),
}


class Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        old_name, module, new_name = MOVED[self.__name__]
        if name != old_name:
            raise AttributeError(name)
        return getattr(import_module(module), new_name)


sys.modules.update({name: Moved(name) for name in MOVED})

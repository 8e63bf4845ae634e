"""What the code of a function tells: whose it is, and which variables it uses."""

import dis
import site
import sys
import sysconfig
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from types import CodeType
from typing import NamedTuple

ROOTS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), Path(__file__).parents[1])
INSTALLED = ("<frozen ", *(f"{root}/" for root in ROOTS))

LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
COLLECTING = ("append", "add", "extend", "update")


def is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(INSTALLED)


def is_users_module(name: object) -> bool:
    module = sys.modules.get(str(name))
    file = getattr(module, "__dict__", {}).get("__file__")
    return not file.startswith(INSTALLED) if file else package_of(name) not in (*sys.stdlib_module_names, "torch")


def package_of(name: object) -> str:
    return str(name).partition(".")[0]


class Variables(NamedTuple):
    globals: frozenset[str]
    # The variables and attributes whose values it uses for more than a tally, such as `n += 1` or `log.append(x)`.
    used: frozenset[str]


@lru_cache(maxsize=4096)
def variables_of(code: CodeType) -> Variables:
    instructions = list(dis.get_instructions(code))
    used = set()
    for _, group in groupby(instructions, lambda one: one.positions and one.positions.lineno):
        line = list(group)
        stored = {one.argval for one in line if one.opname.startswith("STORE_")}
        is_item_stored = any(one.opname == "STORE_SUBSCR" for one in line)
        loads = [one.argval for one in line if one.opname in LOADS]
        for place, name in enumerate(loads):
            is_collected = any(method in COLLECTING for method in loads[place + 1 : place + 2])
            if not (name in stored or is_collected or (is_item_stored and line[0].argval == name)):
                used.add(name)
    return Variables(frozenset(one.argval for one in instructions if one.opname.endswith("_GLOBAL")), frozenset(used))

"""What the code of a function tells: whose it is, and which variables it uses."""

import dis
import site
import sys
import sysconfig
from functools import lru_cache
from importlib.util import find_spec
from itertools import groupby, pairwise
from types import CodeType
from typing import NamedTuple


def folders_of(package: str) -> list[str]:
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


# A recording patches these, so they count as installed wherever they lie: in a clone, or by `pip install --target`.
PATCHED = [folder for package in ("stillrun", "torch", "transformers") for folder in folders_of(package)]
ROOTS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
INSTALLED = ("<frozen ", *(f"{folder}/" for folder in (*ROOTS, *PATCHED)))

LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
ENDINGS = ("LOAD_CONST", "RETURN_", "JUMP")  # What may follow a statement on its line.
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
    imports: frozenset[str]
    # Its constants that could name an attribute, and "is" if it compares two variables by identity.
    words: frozenset[str]


@lru_cache(maxsize=4096)
def variables_of(code: CodeType) -> Variables:
    instructions = list(dis.get_instructions(code))
    texts = frozenset(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
    used = set(texts) if "getattr" in code.co_names else set()
    for _, group in groupby(instructions, lambda one: one.positions and one.positions.lineno):
        line = list(group)
        last = next((one for one in reversed(line) if one.opname.startswith("STORE_")), line[0])
        is_statement = all(one.opname.startswith(ENDINGS) for one in line[line.index(last) + 1 :])
        stored = line[0].argval if last.opname == "STORE_SUBSCR" else last.argval
        loads = [one.argval for one in line if one.opname in LOADS]
        for place, name in enumerate(loads):
            is_collected = any(method in COLLECTING for method in loads[place + 1 : place + 2])
            if not (is_collected or (is_statement and name == stored and last.opname.startswith("STORE_"))):
                used.add(name)
    return Variables(
        frozenset(one.argval for one in instructions if one.opname.endswith("_GLOBAL")),
        frozenset(used),
        frozenset(one.argval for one in instructions if one.opname == "IMPORT_NAME"),
        texts | {"is" for a, b in pairwise(instructions) if b.opname == "IS_OP" and a.opname != "LOAD_CONST"},
    )

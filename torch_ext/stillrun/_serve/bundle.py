"""All that serving needs of a model, and the file that holds it.

That is a file of format 2 with two more records: `extra/serving.json`, which has the fields of a `Manifest`, and
`extra/tokenizer.json`, which is as the library tokenizers writes it.
"""

import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from stillrun import _C
from stillrun._compile import load
from stillrun._generate import Generator
from stillrun._model import Model
from stillrun._model.files import ModelFile

VERSION = 1
MANIFEST, TOKENIZER = "serving.json", "tokenizer.json"

Kind = Literal["chat", "embedder", "reranker"]


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    name: str
    precision: str
    version: int = VERSION
    # For a chat model:
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # by the names that a template knows them by
    # For the others:
    padding: dict[str, int] = field(default_factory=dict)  # for each argument of the model, in their order
    pads_left: bool = False
    max_length: int = 0
    truncates_left: bool = False
    prompt: str = ""  # It goes before each text, or before the query.


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    tokenizer: str
    model: Generator | Model

    def save(self, path: Path) -> None:
        extras = {MANIFEST: json.dumps(asdict(self.manifest)), TOKENIZER: self.tokenizer}
        if isinstance(self.model, Generator):
            self.model._decoder.save(str(path), extras)
        else:
            _C.save_programs({"main": self.model._engine}, str(path), extras)

    def trim(self) -> None:
        """Gives back to the system what making it has left free."""
        for engine in self.model._decoder.programs() if isinstance(self.model, Generator) else [self.model._engine]:
            engine.trim()

    @staticmethod
    def load(path: Path, max_batch: int, cache_bytes: int) -> "Bundle":
        ModelFile.of(path).is_export()  # It refuses any other kind of file, and says what that is.
        with zipfile.ZipFile(path) as archive:
            extras = {name.partition("/extra/")[2]: name for name in archive.namelist()}
            if not extras.keys() >= {MANIFEST, TOKENIZER}:
                raise ValueError(f"stillrun: '{path}' has no tokenizer. Make a file for serving with `stillrun pack`")
            fields, tokenizer = json.loads(archive.read(extras[MANIFEST])), archive.read(extras[TOKENIZER]).decode()
        if fields["version"] != VERSION:
            raise ValueError(
                f"stillrun: '{path}' was packed in version {fields['version']}, and this release reads version "
                f"{VERSION}. Upgrade stillrun"
            )
        manifest = Manifest(**fields)
        if manifest.kind == "chat":
            return Bundle(manifest, tokenizer, Generator.load(path, max_batch=max_batch, cache_bytes=cache_bytes))
        return Bundle(manifest, tokenizer, load(path))

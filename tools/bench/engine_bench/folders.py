"""What is kept between runs, outside the checkout.

ascend_core has a cache folder too, but importing it loads torch_npu, which needs CANN.
"""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from engine_bench.cases import Engine

CHECKOUT = Path(__file__).resolve().parents[3]


def bench_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ascend-bench"


def made_once(kind: str, recipe: object, make: Callable[[Path], None]) -> Path:
    """A folder named after its recipe. One that was left half-made is made again."""
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    folder = bench_root() / f"{kind}-{digest[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "complete").exists():
            make(folder)
            (folder / "complete").touch()
    return folder


def model_folder(engine: Engine) -> Path:
    """A model without weights. Its path must not vary, as it is part of vLLM's cache keys."""
    files = {
        "config.json": dict(engine.config),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        **engine.files,
    }

    def write(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        words = {f"w{token}": token for token in range(engine.config["vocab_size"])}
        Tokenizer(WordLevel(words, unk_token="w1")).save(str(folder / "tokenizer.json"))

    return made_once("model", files, write)

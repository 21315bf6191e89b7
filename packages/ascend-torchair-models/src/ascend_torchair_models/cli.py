"""The `ascend-torchair-cache` command."""

import argparse
import os
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-torchair-cache",
        description="Compiled graphs under TORCHAIR_CACHE_HOME, or else ./.torchair_cache.",
    )
    parser.add_argument("action", choices=("list", "clear"))
    action = parser.parse_args(argv).action
    # torch would otherwise load torch_npu, which fails on a host without CANN.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    from ascend_torchair_models.cache import cache_home, clear

    try:
        if action == "clear":
            print(f"Removed {clear()} configuration(s) from {cache_home()}")
        else:
            _list()
    except OSError as error:  # such as another user's folder
        raise SystemExit(f"Cannot {action} all of {cache_home()}: {error}") from None
    return 0


def _list() -> None:
    from ascend_torchair_models.cache import Cache, cache_home

    caches = Cache.all()
    print(f"{len(caches)} configuration(s) in {cache_home()}")
    for cache in caches:
        facts = cache.facts() or {}
        size = sum(path.stat().st_size for path in cache.folder.rglob("*") if path.is_file())
        model, chip, ranks = (facts.get(name, "?") for name in ("model", "chip", "ranks"))
        print(
            f"{cache.folder.name}  {model}  {chip}  {ranks} rank(s)  "
            f"{len(cache.graphs())} graph(s)  {size / 2**20:.1f} MiB"
        )

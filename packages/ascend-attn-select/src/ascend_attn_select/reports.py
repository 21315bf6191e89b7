"""Table entries as text."""

from ascend_attn_select.table import Entry, Machines


def explain(key: str, entry: Entry | None, refused: dict[str, str], in_full: bool) -> str:
    """`refused` has the candidates that cannot take the shape, and so were never run."""
    entry = entry or Entry(None, {}, {})
    if not in_full:
        return f"{key}: {_winner(entry)}"
    notes = {name: _time(entry, name) for name in entry.ranking}
    notes |= {name: f"rejected: {reason}" for name, reason in entry.rejected.items()}
    notes |= {name: f"not run: {reason}" for name, reason in refused.items() if name not in notes}
    width = max(map(len, notes), default=0)
    lines = [
        f"{'*' if name == entry.winner else ' '} {name:{width}}  {notes[name]}" for name in notes
    ]
    return "\n".join([f"{key}: {_winner(entry)}", *lines])


def show(machines: Machines) -> str:
    lines = []
    for name, entries in machines.items():
        lines += [name, *(f"  {key}: {_winner(entry)}" for key, entry in entries.items())]
    return "\n".join(lines) or "The table is empty."


def _winner(entry: Entry) -> str:
    return "reference" if entry.winner is None else f"{entry.winner}, {_time(entry, entry.winner)}"


def _time(entry: Entry, name: str) -> str:
    time = entry.microseconds.get(name)
    if time is None:
        return "right, and not timed as it has no rival" if entry.microseconds else "pinned"
    return f"{time:.1f} us"

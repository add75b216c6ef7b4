from collections.abc import Callable

from fptrap.runtime.findings import Findings

opened: list[Findings]
present_blocks: Callable[[], tuple[object, ...]]

def watch_for(kind: str = ...) -> tuple[Findings | None, bool]: ...
def watching() -> bool: ...
def asked_for(setting: str) -> bool: ...

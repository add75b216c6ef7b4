"""Everything that differs between versions of CPython: frames, bytecode and hooks."""

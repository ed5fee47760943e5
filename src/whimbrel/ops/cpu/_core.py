"""The types of the native core are in _core.pyi. Its builds lie beside this file, one for each instruction set."""

"""The gates of the NIXL plugin, which need the headers of a release of NIXL."""

from .gate import Gate, install_wheel
from .needs import network_namespaces, program, python_3_11, setting

NEEDS = (
    setting("NIXL_ROOT", "the prefix of an installed NIXL, or its source"),
    setting("NIXL_VERSION", "the release of NIXL in NIXL_ROOT"),
    python_3_11("python3"),
)
_PYTHON = "$TARGET/nixl-$NIXL_VERSION/bin/python"
_BUILD = """
    cargo build --locked -p kvdock-ffi
    cmake -S host/nixl -B "$TARGET/nixl" -DNIXL_ROOT="$NIXL_ROOT" -DNIXL_VERSION="$NIXL_VERSION" \\
        -DKVDOCK_LIBRARY="$TARGET/debug/libkvdock_c.a"
    cmake --build "$TARGET/nixl" --parallel
"""
_TEST = f"""
    {install_wheel(_PYTHON)}
    export NIXL_PLUGIN_DIR=$TARGET/nixl
    unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - \\
        "{_PYTHON}" -m pytest host/nixl/tests
"""
GATES = [
    Gate("plugin", _BUILD, needs=(program("cargo"), program("cmake")), after="wheel"),
    Gate("agent", _TEST, needs=(network_namespaces,), after="plugin"),
]

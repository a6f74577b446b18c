# What arm.sh and windows.sh share. Each keeps its emulated Python in a folder of build/.
set -euo pipefail
cd "$(dirname "$0")/../.."
PYTHON=${PYTHON:-python3}
unset PYTHONDONTWRITEBYTECODE  # parsing Numba again is slow under an emulator

# need COMMAND PACKAGE...: installs Debian's packages, unless the command is there.
need() {
    command -v "$1" >/dev/null || { apt-get update -q && apt-get install -qy --no-install-recommends "${@:2}"; }
}

# install_wheels FOLDER OPTION...: the project's dependencies and pytest, for another platform.
install_wheels() {
    "$PYTHON" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
        "$PYTHON" -m pip install -q --no-compile --no-warn-conflicts --upgrade --only-binary=:all: -r /dev/stdin pytest --target "$@"
}

command -v micromamba >/dev/null || { echo "This needs micromamba, to fetch the other platform's Python." >&2; exit 1; }

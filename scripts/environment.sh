# Sourced by the other scripts: `environment EXTRAS` makes .venv if pyproject.toml is newer than it.
project=$(cd "$(dirname "$0")/.." && pwd)
venv=$project/.venv

environment() {
    stamp=$venv/installed$1
    [ -e "$stamp" ] && cmp -s "$stamp" "$project/pyproject.toml" && return
    echo "Installing hwdetect$1 into $venv" >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$project$1" >&2
    # Where PYTHONDONTWRITEBYTECODE is set, every start would otherwise compile the package again.
    "$venv/bin/python" -m compileall -q "$project/hwdetect" >&2
    cp "$project/pyproject.toml" "$stamp"
}

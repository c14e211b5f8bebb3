"""Calls the command, in this process for speed or as a real one."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from hwdetect.cli import main

PROJECT = Path(__file__).resolve().parents[2]
COMMAND = str(Path(sys.executable).with_name("hwdetect"))


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """All output, without its line wrapping."""
        return " ".join((self.out + self.err).split())


def cli(*arguments, root=None, **env):
    """`env` is the environment of the process that `root` describes."""
    options = ["--root", str(getattr(root, "path", root))] if root else []
    options += [part for name, value in env.items() for part in ("--env", f"{name}={value}")]
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*options, *map(str, arguments)])
    out.flush()
    return Done(status, out.buffer.getvalue().decode(), err.getvalue())


def spawn(*argv, env=None, **options):
    done = subprocess.run(
        list(map(str, argv)), env={**os.environ, **(env or {})}, capture_output=True, text=True, timeout=240, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return Done(done.returncode, done.stdout, done.stderr)


def python(code, **env):
    """What a fresh interpreter prints, as JSON."""
    done = spawn(sys.executable, "-c", code, env=env)
    assert done.status == 0, done.err
    return done.json


def need(available, what):
    """Skips for want of a tool, except in CI, which installs them all."""
    if not available:
        (pytest.fail if os.environ.get("HWDETECT_TEST_REQUIRE_TOOLS") else pytest.skip)(f"needs {what}")


def tool(name):
    need(shutil.which(name), name)
    return shutil.which(name)


def ids(devices):
    return [device.id for device in devices]


def states(machine):
    return [device.state for device in machine.accelerators]


def warned(result):
    return {warning.id for warning in result.warnings}

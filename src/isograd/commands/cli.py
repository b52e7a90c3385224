"""`isograd COMMAND`."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from isograd.commands.composing import compose_and_call
from isograd.commands.train import train
from isograd.commands.verify import verify
from isograd.errors import describe
from isograd.launch.lifetime import Terminated, unwind_on_sigterm

_COMMANDS = {"train": train, "verify": verify}
_USAGE = """\
usage: isograd COMMAND [OVERRIDE ...]

  train    Train a model.                                    isograd train +experiment=clip_digits
  verify   Compare a layout's gradient with plain autograd.  isograd verify +experiment=clip_digits cluster.nproc=3

`isograd train --help` lists the settings."""
_HEAD_START_S = 3.0


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("-h", "--help", "--version"):
        print(f"isograd {metadata.version('isograd')}" if name == "--version" else _USAGE)
        return
    if name not in _COMMANDS:
        print(f"{name} is not a command.\n{_USAGE}" if name else _USAGE, file=sys.stderr)
        sys.exit(2)
    unwind_on_sigterm()
    try:
        compose_and_call(_COMMANDS[name], rest)
    except KeyboardInterrupt as stop:
        _exit("Stopped.", 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT))
    except Exception as error:
        _exit(describe(error), 1)


def _exit(message: str, status: int) -> NoReturn:
    if "RANK" not in os.environ:
        print(message, file=sys.stderr)
        sys.exit(status)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(status))
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # If the node's first rank has the same to say, torchrun ends us before we repeat it.
        time.sleep(_HEAD_START_S)
    sys.stdout.flush()
    print(f"[rank {os.environ['RANK']}] {message}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit may wait on collectives that will never complete

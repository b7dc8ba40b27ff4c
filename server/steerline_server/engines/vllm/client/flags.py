"""The options that a user passes on to vLLM, after the `--`."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from steerline_data.errors import SteerlineError

# vLLM's flags that would make the server's results differ from what it records or promises, each with its advice.
_RESERVED_FLAGS = {
    "model": "give MODEL before the --",
    "dtype": "give it before the --",
    "trust_remote_code": "give it before the --",
    "revision": "give it before the --",
    "code_revision": "every file comes from the model's one revision",
    "tokenizer_revision": "every file comes from the model's one revision",
    "hf_config_path": "every file comes from the model's one revision",
    "tokenizer": "Steerline tokenises with the model's own",
    "logprobs_mode": "logprobs are always the model's own",
}


class Flags(NamedTuple):
    args: AsyncEngineArgs
    chosen: set[str]  # the names of those that the user has set. `enforce_eager` is among them whichever way it is set.


def parse_flags(flags: Sequence[str]) -> Flags:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = refuse_flags
    parser.set_defaults(enforce_eager=None)
    given = parser.parse_args(list(flags))
    chosen = {name for name, value in vars(given).items() if value != parser.get_default(name)}
    for name, advice in _RESERVED_FLAGS.items():
        if name in chosen:
            refuse_flags(f"--{name.replace('_', '-')} cannot be passed on; {advice}")
    given.enforce_eager = bool(given.enforce_eager)
    return Flags(AsyncEngineArgs.from_cli_args(given), chosen)


def refuse_flags(message: str) -> NoReturn:
    raise SteerlineError(f"vLLM's options: {message}")

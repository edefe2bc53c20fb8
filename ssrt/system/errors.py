"""One line, not a traceback, for whatever a user can put right."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

EXTRAS = {"matplotlib", "yaml", "safetensors", "huggingface_hub", "onnx", "onnxscript", "onnxruntime", "tensorboard"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


@contextmanager
def plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name that the terminal cannot show
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        sys.exit(f"error: this needs the package {'PyYAML' if error.name == 'yaml' else error.name}: pip install it")
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        sys.exit("error: out of memory: lower --batch-size or --size, or choose a smaller --model")

"""Printing that cannot end a run."""

import os
import sys

from tqdm import tqdm

from .processes import rank


def say(text: str) -> None:
    """From the first process only, and above any progress bar."""
    if rank() == 0 and sys.stdout:
        try:
            with tqdm.external_write_mode():
                print(text, flush=True)
        except OSError:  # the terminal has closed, or Ctrl-C has ended `tee`: there is still a checkpoint to save
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

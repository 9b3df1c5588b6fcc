"""The progress bar of a fit. The driver draws it, so it works on every scheduler."""

from __future__ import annotations

import sys
import threading
from typing import Any

# With verbose="auto", the bar appears after this many seconds.
_AUTO_DELAY = 2.0


class Progress:
    """Counts passes and shows the log-likelihood. At `verbose` 2 it also prints lines."""

    def __init__(self, verbose: int | str, interval: int = 10) -> None:
        self._verbose = verbose
        self._interval = interval
        self._bar: Any = None
        self._finished = threading.Event()
        self._clock = threading.Thread(target=self._tick, name="daskgmm-progress", daemon=True)

    def __enter__(self) -> Progress:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if watched if self._verbose == "auto" else self._verbose:
            from tqdm.std import tqdm

            class Bar(tqdm):
                monitor_interval = 0  # tqdm's monitor thread would outlive the fit

            self._bar = Bar(
                bar_format="daskgmm: pass {n} [{elapsed}{postfix}]",
                delay=_AUTO_DELAY if self._verbose == "auto" else 0,
                miniters=0,
                initial=1,
            )
            self._clock.start()
        self._passes = 0
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._finished.set()
            self._clock.join()
            self._bar.n = max(self._passes, 1)
            self._bar.close()

    def count_pass(self) -> None:
        self._passes += 1
        if self._bar is not None:
            self._bar.update(self._passes - self._bar.n)

    def show(self, log_likelihood: float) -> None:
        if self._bar is None:
            return
        text = f"log-likelihood {log_likelihood:.6f}"
        self._bar.set_postfix_str(text, refresh=False)
        if self._verbose not in ("auto", 1) and self._passes % self._interval == 0:
            self._bar.write(f"pass {self._passes}: {text}")

    def _tick(self) -> None:
        """Keep the clock moving, and let the bar appear, in the middle of a long pass."""
        while not self._finished.wait(0.5):
            self._bar.update(0)

"""Compiles every kernel into the cache: `python -m daskgmm.compile`.

Run it once where an image is built or a shared folder is set up, so that no later fit or prediction
waits for the compiler. The machine code suits the kind of processor that compiled it. The cache is
the folder `NUMBA_CACHE_DIR` if that is set, and otherwise lies beside the package.
"""

from __future__ import annotations

import argparse
import sys

from tqdm import tqdm

from daskgmm._kernels.loader import compiled


def main() -> None:
    argparse.ArgumentParser("python -m daskgmm.compile", description=__doc__).parse_args()
    loaders, n_compiled = compiled().LOADERS, 0
    for load in tqdm(loaders, "Compiling", unit="kernel", leave=False, disable=None):
        kernel = load()
        if not compiled().is_kept(kernel):
            sys.exit(
                "The compiled kernels cannot be saved, so every new process would compile them "
                "again. Set NUMBA_CACHE_DIR to a folder that is writable and has free space."
            )
        n_compiled += bool(kernel.stats.cache_misses)
    print(f"All {len(loaders)} kernels are in {kernel.stats.cache_path} ({n_compiled} are new).")


if __name__ == "__main__":
    main()

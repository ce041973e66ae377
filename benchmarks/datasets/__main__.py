"""Build one data file of the quality tables from a local copy of its source."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from . import banking, cranfield, omniglot, records, seismic

BUILDERS = {
    "banking77": banking.build,
    "omniglot": omniglot.build,
    "omniglot_images": omniglot.read_drawings,
    "seismic": seismic.build,
    "abt_buy": records.build_abt_buy,
    "amazon_google": records.build_amazon_google,
    "cora": records.build_cora,
    "cranfield": cranfield.build,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.datasets", description=__doc__)
    parser.add_argument("name", choices=BUILDERS)
    parser.add_argument("source", type=Path, help="the folder with the files that docs/data.md lists")
    parser.add_argument("--out", type=Path, required=True, help="the folder in which to write NAME.npz")
    options = parser.parse_args(arguments)
    target = options.out / f"{options.name}.npz"
    try:
        options.out.mkdir(parents=True, exist_ok=True)  # fail here, not after minutes of embedding
        arrays = BUILDERS[options.name](options.source)
    except (OSError, ValueError) as error:
        parser.error(f"cannot build {options.name}: {error}\ndocs/data.md lists the files expected.")
    np.savez_compressed(target, **arrays)
    print(f"Wrote {target}")
    for key, array in arrays.items():
        print(f"  {key}: {array.dtype} {list(array.shape)}")


if __name__ == "__main__":
    main()

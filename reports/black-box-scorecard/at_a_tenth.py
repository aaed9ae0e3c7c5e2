"""The standard mechanisms at the epsilon of 0.1 that DP-Sniper was tried on."""

import runpy
from functools import partial
from pathlib import Path

standard = runpy.run_path(str(Path(__file__).parents[2] / "examples/mechanisms.py"))
laplace_at_one = partial(standard["laplace"], epsilon=1.0)
laplace = partial(standard["laplace"], epsilon=0.1)
noisy_max_value = partial(standard["noisy_max_value"], epsilon=0.1)
noisy_max_value_exponential = partial(standard["noisy_max_value_exponential"], epsilon=0.1)
sparse_vector_3 = partial(standard["sparse_vector_3"], epsilon=0.1)
sparse_vector_4 = partial(standard["sparse_vector_4"], epsilon=0.1)
sparse_vector_5 = partial(standard["sparse_vector_5"], epsilon=0.1)
sparse_vector_6 = partial(standard["sparse_vector_6"], epsilon=0.1)

"""GGUF files with a real model's shapes and quantization mix, and random weights.

Speed depends on shapes, storage formats and expert routing, not on what a model has learnt, so
such a file stands in for a download of tens of gigabytes. The same arguments give the same bytes,
whatever the number of threads.

What differs from the real files:

* There is no tokenizer (token ids only), or under `Preset.tokenizer` a made-up one.
* The multi-token-prediction (MTP) block is always in the model's own file. It is as random as
  the rest, so it costs what a real one does and its drafts are almost never accepted.
* Flash-Next's n-gram table is cut from 28.8 GB to about 1 GB. A token reads the same
  number of rows from it.
* Routing is close to a random function of the current token. It is uniform over the
  experts unless ``--router-skew`` is given, and has none of real text's locality.
* Large tensors are windows into a pool of random blocks, so the file compresses well.
"""

from strata.bench.synthetic.presets import PRESETS, Preset
from strata.bench.synthetic.writer import reskew, write_gguf

__all__ = ["PRESETS", "Preset", "reskew", "write_gguf"]

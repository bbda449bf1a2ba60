"""LazySlide's side of `patches`, as a script for an environment that has LazySlide.

For each line that it reads, it goes from the file to features once, and prints the seconds.
"""

import json
import sys
import time

import lazyslide
import numpy as np
import torch
from _encoder import plain_encoder
from wsidata import open_wsi
from wsidata.io import add_tiles

path, folder, threads, clock = sys.argv[1:]
torch.set_num_threads(int(threads))
now = getattr(time, clock)
corners = np.load(f"{folder}/corners.npy")

for line in sys.stdin:
    transform, encode = plain_encoder(*json.loads(line))
    start = now()
    slide = open_wsi(path, store=None, reader="openslide")
    # By default it takes the finest level that memory allows.
    lazyslide.pp.find_tissues(slide, level=-1)
    lazyslide.pp.tile_tissues(slide, 512)
    add_tiles(slide, "chosen", corners, slide.tile_spec("tiles"), np.zeros(len(corners), int))
    features = lazyslide.tl.feature_extraction(
        slide,
        encode,
        transform=transform,
        tile_key="chosen",
        key_added="features",
        device="cpu",
        batch_size=4,
        pbar=False,
        return_features=True,
    )
    seconds = now() - start
    np.save(f"{folder}/features.npy", features)
    print(seconds, flush=True)

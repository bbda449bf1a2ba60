"""mmsub's training, from features that are already read, as its peers start.

Usage: python -m benchmarks._study_ours FOLDER. It writes FOLDER/out/server.npy.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from mmsub.jobs.train import Train
from mmsub_simulation.hospitals import federate, open_gates

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    study, cohort = pickle.loads((folder / "mmsub.pickle").read_bytes())
    model = federate(open_gates(study, cohort), Train().run).model
    weights = [fitted["weights"] for fitted in model.modalities.values()]
    np.save(folder / "out" / "server.npy", np.vstack(weights))

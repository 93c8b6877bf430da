"""Write files.zip. Run it only with commit 1155552 installed; the tests then hold later code to its results.

All the data is simulated.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import stream_space
from stream_space import analysis

GESTURES = "gestures=right_hand_wave,left_arm_clockwise,hand_clapping"
TRAINING = {"width": 0.25, "epochs": 6, "calibrate": False, "clean": True, "sensor": "48x48", "seed": 1}

with tempfile.TemporaryDirectory() as folder:
    with chdir(folder):
        stream_space.record(f"simulate:?{GESTURES}&seconds=1.2&rest=0.7", "take.npz", sensor="48x48")
        for arch in ("convlstm", "vgg9"):
            model = f"{arch}.safetensors"
            stream_space.train(
                f"simulate:?people=12&{GESTURES}&seconds=1&rest=0.3", model, arch=arch, **TRAINING
            )
            for condition in ("on", "off"):
                out = f"{arch}-{condition}.zarr"
                stream_space.run("take.npz", out, model=model, adapter="none", condition=condition)
        stream_space.run("take.npz", "run.zarr", model="convlstm.safetensors", corrupt="time_jitter:1")
        found = {
            "summary": analysis.summarize("run.zarr").iloc[0].to_dict(),
            "segments": stream_space.find_segments("run.zarr").to_dict("records"),
        }
        Path("run.json").write_text(json.dumps(found))
    shutil.make_archive(str(Path(__file__).with_name("files")), "zip", folder)

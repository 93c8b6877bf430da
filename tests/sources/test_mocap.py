import re

import numpy as np
import pytest

from stream_space import StreamSpaceError, open_source
from stream_space.sources.simulator.bvh import LEG_LENGTH_M, read_skeleton
from stream_space.sources.simulator.mocap import HELD_OUT_SUBJECTS, MocapClips
from stream_space.sources.simulator.motions import MOTIONS, mirror_label
from stream_space.sources.simulator.skeleton import (
    HANDS,
    SHOULDERS,
    face_camera,
    graft_arms,
    mirror_skeleton,
    rotate_points,
)

FRAME_COUNT = 121


def format_joint(name, offset, children=""):
    children = children or "End Site { OFFSET 0 8 0 }"
    return f"JOINT {name}\n{{\nOFFSET {offset}\nCHANNELS 3 Zrotation Yrotation Xrotation\n{children}\n}}\n"


def format_chain(names, offsets):
    text = ""
    for name, offset in reversed([*zip(names, offsets, strict=True)]):
        text = format_joint(name, offset, text)
    return text


def make_bvh(prefix="", left_arm_degrees=(0, 0, 0)):
    """Return a T-pose in centimetres at 60 Hz that walks along x, with its left arm at (z, y, x) degrees."""
    limbs = ""
    for side, sign in (("Left", 1), ("Right", -1)):
        arm, leg = (
            [f"{prefix}{side}{name}" for name in names.split()]
            for names in ("Arm ForeArm Hand", "UpLeg Leg Foot")
        )
        limbs += format_chain(arm, [f"{sign * 18} 50 0", f"{sign * 30} 0 0", f"{sign * 25} 0 0"])
        limbs += format_chain(leg, [f"{sign * 9} 0 0", "0 -42 0", "0 -42 0"])
    spine = format_chain([prefix + name for name in ("Spine", "Neck", "Head")], ["0 25 0", "0 28 0", "0 9 0"])
    root = f"ROOT {prefix}Hips\n{{\nOFFSET 0 0 0\nCHANNELS 3 Xposition Yposition Zposition\n{limbs}{spine}}}"
    rows = [" ".join(map(str, [frame, 90, 0, *left_arm_degrees, *[0] * 42])) for frame in range(FRAME_COUNT)]
    return (
        f"HIERARCHY\n{root}\nMOTION\nFrames: {FRAME_COUNT}\nFrame Time: 0.0166667\n" + "\n".join(rows) + "\n"
    )


def convert_to_z_up(text):
    """Return `make_bvh`'s text as Blender writes it: (x, y, z) becomes (x, -z, y)."""
    text = re.sub(r"OFFSET (\S+) (\S+) 0", r"OFFSET \1 0 \2", text)
    return re.sub(r"(?m)^(\d+) 90 0", r"\1 0 90", text)


@pytest.fixture
def read_text(tmp_path):
    def read(text):
        (tmp_path / "clip.bvh").write_bytes(text.encode())
        return read_skeleton(tmp_path / "clip.bvh", 30)

    return read


def test_bvh_gives_metres_at_the_requested_rate(read_text):
    joints = read_text(make_bvh())
    assert LEG_LENGTH_M == 0.84 and joints.shape[1:] == (18, 3)
    np.testing.assert_allclose(np.diff(joints[:, 0, 0]), 0.02, atol=1e-4)
    np.testing.assert_allclose(joints[0, SHOULDERS[0] + 2] - joints[0, 0], [0.73, 0.5, 0], atol=1e-3)


@pytest.mark.parametrize(("degrees", "expected"), [((90, 0, 0), (0, 0.55, 0)), ((90, 90, 0), (0, 0, -0.55))])
def test_rotations_apply_in_the_order_of_their_channels(read_text, degrees, expected):
    arm = read_text(make_bvh(left_arm_degrees=degrees))[0, SHOULDERS[0] :]
    np.testing.assert_allclose(arm[2] - arm[0], expected, atol=2e-3)


@pytest.mark.parametrize(
    "text",
    [
        make_bvh("mixamorig:"),
        make_bvh("Character1_"),
        re.sub(r"(L|R)(?:eft|ight)(\w+)", r"\2.\1", make_bvh()),
        "\ufeff" + make_bvh().replace("\n", "\r\n\r\n"),
        make_bvh().lower().replace(" ", "\t"),
        convert_to_z_up(make_bvh()),
    ],
    ids=["mixamo", "character prefix", "side suffix", "windows", "lower case and tabs", "z up"],
)
def test_other_exporters_give_the_same_skeleton(read_text, text):
    np.testing.assert_array_equal(read_text(text), read_text(make_bvh()))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "MOTION"),
        (make_bvh().replace("LeftForeArm", "Bone7"), "leftforearm"),
        (make_bvh().replace("Zposition", "Zposition Xrotation"), "channels"),
        (make_bvh()[:-30] + "\n1 2\n", "columns"),
        (make_bvh().replace("0 -42 0", "0 0 0"), "length of 0"),
    ],
    ids=["empty", "unknown joint", "extra channel", "cut off", "no leg length"],
)
def test_an_unusable_file_is_named_with_the_cause(read_text, text, cause):
    with pytest.raises(StreamSpaceError, match=rf"clip\.bvh.*{cause}"):
        read_text(text)


def test_a_directory_named_after_a_gesture_labels_its_clips(tmp_path):
    for name in ("Right hand wave/a.bvh", "office/b.BVH"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(make_bvh())
    clips = MocapClips.load(tmp_path)
    assert [span[:2] for span in clips.gestures] == [("Right hand wave/a.bvh", "right_hand_wave")]
    assert clips.everyday_clips == ["office/b.BVH"]
    assert MocapClips.load(tmp_path / "office/b.BVH").everyday_clips == ["b.BVH"]
    rooms = open_source(f"simulate:rooms?scenes=6&motion={tmp_path}", sensor="48x48")
    assert sum(len(recording.read()) > 0 for recording in rooms) == 6


def test_held_out_subjects_and_clips_with_gestures_are_never_everyday_training_data(data_directory):
    clips = MocapClips.load(data_directory / "motion/cmu.npz")
    training = clips.select_subjects(held_out=False)
    assert not {int(clip.split("_")[0]) for clip in training.joints} & HELD_OUT_SUBJECTS
    assert "14_24" in training.joints and "14_24" not in training.everyday_clips


def test_facing_mirroring_and_grafting_preserve_the_pose(read_text):
    raised, level = (read_text(make_bvh(left_arm_degrees=(z, 0, 0))) * [1, -1, 1] for z in (90, 0))
    np.testing.assert_allclose(face_camera(rotate_points(raised, 2.5)), raised, atol=1e-6)
    assert mirror_skeleton(raised)[0, HANDS[1], 1] == raised[0, HANDS[0], 1] < raised[0, HANDS[1], 1]
    np.testing.assert_allclose(graft_arms(level, raised + 3), raised, atol=1e-6)


def test_a_mirror_swaps_the_side_and_the_direction():
    assert mirror_label("right_arm_clockwise") == "left_arm_counter_clockwise"
    assert all(
        mirror_label(mirror_label(label)) == label and mirror_label(label) in MOTIONS for label in MOTIONS
    )

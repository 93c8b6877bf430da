"""Read skeletons from BVH motion-capture files."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation

from stream_space.core.errors import StreamSpaceError
from stream_space.sources.simulator.skeleton import ANKLE, HEAD, HIP, HIPS, LEFT, LIMBS, Curve

LEG_LENGTH_M = 0.84
"""BVH states no unit, so every skeleton is scaled to this length from hip to ankle."""
MAX_FILE_BYTES = 1 << 30

_NODE = re.compile(
    r"(?:(?:ROOT|JOINT)\s+(?P<name>[^\n{]+?)|End\s+Site)\s*\{\s*OFFSET\s+(?P<offset>\S+\s+\S+\s+[^\s}]+)"
    r"(?:\s+CHANNELS\s+\d+(?P<channels>(?:\s+[XYZ](?:position|rotation))*))?|(?P<close>\})",
    re.IGNORECASE,
)
_MOTION_HEADER = re.compile(r"MOTION\s+Frames:\s*\d+\s+Frame\s+Time:\s*(\S+)", re.IGNORECASE)
_SPINE_NAMES = ("hips hip pelvis", "spine1 chest spine", "neck1 neck", "headtopend headend head")
_LIMB_NAMES = (
    "arm upperarm uparm shldr shoulder",
    "forearm lowerarm lowarm elbow",
    "hand wrist",
    "handmiddle1 handindex1end handindex1 mid1 handend wristend",
    "upleg upperleg thigh hip",
    "leg lowerleg lowleg shin calf knee",
    "foot ankle",
)
"""Each joint's names in common skeletons, the most specific first. NAMEend is the first child of NAME."""


def read_skeleton(path: Path, frame_rate_hz: float) -> NDArray[np.float32]:
    """Return [frame, joint, xyz] at `frame_rate_hz`, in metres rounded to millimetres, with y up."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        positions, frame_time_s, tallest_axis = _read_positions(path, frame_rate_hz)
        joints = _select_joints(positions)
        if len(times_s := np.arange(len(joints)) * frame_time_s) > 1:
            joints = make_interp_spline(times_s, joints, k=1)(np.arange(0, times_s[-1], 1 / frame_rate_hz))
        leg = joints[0, LIMBS[LEFT]][HIP : ANKLE + 1]
        if not (leg_length := np.linalg.norm(np.diff(leg, axis=0), axis=1).sum()):
            raise ValueError("its left leg has a length of 0")
    except ValueError as error:
        raise StreamSpaceError(
            f"Cannot read {path} as BVH: {error}. Export it again, or remove it."
        ) from error
    # Blender writes z up. The rest pose tells that from a person who lies along z.
    if tallest_axis == 2 == np.median(joints[:, HEAD] - joints[:, HIPS], axis=0).argmax():
        joints = joints[..., [0, 2, 1]] * [1, 1, -1]
    skeleton: NDArray[np.float32] = (LEG_LENGTH_M / leg_length * joints).round(3).astype(np.float32)
    return skeleton


def _select_joints(positions: dict[str, Curve]) -> Curve:
    """Return [frame, joint, xyz]. Any prefix of the hips' name, such as the character's, is ignored."""
    matches = (re.fullmatch("(.*)(hips|pelvis)", name) for name in positions)
    prefix = next((match[1] for match in matches if match), "")
    positions = {name.removeprefix(prefix): curve for name, curve in positions.items()}
    # A side is a prefix or a suffix. The suffix precedes "end", as in handlend for the child of hand.L.
    joint_aliases = [names.split() for names in _SPINE_NAMES] + [
        [
            alias
            for name in names.split()
            for alias in (side + name, side[0] + name, re.sub("(?=end$)|$", side[0], name, count=1))
        ]
        for side in ("left", "right")
        for names in _LIMB_NAMES
    ]
    curves = []
    for aliases in joint_aliases:
        if not (name := next(filter(positions.__contains__, aliases), None)):
            raise ValueError(f"it has no joint with any of the names {', '.join(aliases)}")
        curves.append(positions[name])
    return np.stack(curves, axis=1)


def _read_positions(path: Path, min_frame_rate_hz: float) -> tuple[dict[str, Curve], float, int]:
    """Return each node's positions [frame, xyz] by its simplified name, and the seconds between frames.

    The last value is the axis, y or z, along which the rest pose is longer.
    """
    if len(parts := _MOTION_HEADER.split(path.read_text("utf-8-sig"))) != 3 or float(parts[1]) <= 0:
        raise ValueError("it has no MOTION section with Frames and a positive Frame Time")
    hierarchy, frame_time_s, rows = parts[0], float(parts[1]), [*filter(str.strip, parts[2].splitlines())]
    stride = max(1, int(1.01 / frame_time_s / min_frame_rate_hz))
    if len(rows) < 2:
        raise ValueError(f"it has {len(rows)} frames, and needs two")
    values = np.loadtxt(rows[1::stride], ndmin=2)  # the first frame is often an added T-pose
    nodes = [(node, (node["channels"] or "").lower().split()) for node in _NODE.finditer(hierarchy)]
    if (channel_count := sum(len(channels) for _, channels in nodes)) != values.shape[1]:
        raise ValueError(
            f"it declares {channel_count} channels, but its frames have {values.shape[1]} values"
        )

    columns, positions = iter(values.T), dict[str, Curve]()
    ancestors = [("", np.zeros((len(values), 3)), np.eye(3))]
    for node, channel_names in nodes:
        if node["close"]:
            ancestors = ancestors[:-1] or ancestors
            continue
        parent_name, parent_position, rotation = ancestors[-1]
        channels = {name[:2]: next(columns) for name in channel_names}
        offset = np.tile(np.array(node["offset"].split(), float), (len(values), 1))
        for index, axis in enumerate("xyz"):
            offset[:, index] = channels.get(f"{axis}p", offset[:, index])
        position = parent_position + (rotation @ offset[..., None])[..., 0]
        if order := "".join(axis for axis, kind in map(tuple, channels) if kind == "r"):
            angles = np.stack([channels[f"{axis}r"] for axis in order], axis=-1)
            rotation = rotation @ Rotation.from_euler(order.upper(), angles, degrees=True).as_matrix()
        name = re.sub(r".*:|[\W_]", "", node["name"] or "").lower()
        positions.setdefault(f"{parent_name}end", position)
        positions[name] = position
        ancestors.append((name, position, rotation))
    offsets = np.array([node["offset"].split() for node, _ in nodes[1:] if node["offset"]], float).reshape(
        -1, 3
    )
    return positions, frame_time_s * stride, 1 + int(np.abs(offsets[:, 1:]).sum(axis=0).argmax())

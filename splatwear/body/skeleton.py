"""The skeleton that all body models have in common: SMPL-X's 55 joints, in SMPL-X's order."""

SIDES = ("left", "right")
FINGERS = ("index", "middle", "pinky", "ring", "thumb")

_PARENT_NAMES: dict[str, str | None] = {
    "pelvis": None,
    "left_hip": "pelvis",
    "right_hip": "pelvis",
    "spine1": "pelvis",
    "left_knee": "left_hip",
    "right_knee": "right_hip",
    "spine2": "spine1",
    "left_ankle": "left_knee",
    "right_ankle": "right_knee",
    "spine3": "spine2",
    "left_foot": "left_ankle",
    "right_foot": "right_ankle",
    "neck": "spine3",
    "left_collar": "spine3",
    "right_collar": "spine3",
    "head": "neck",
    "left_shoulder": "left_collar",
    "right_shoulder": "right_collar",
    "left_elbow": "left_shoulder",
    "right_elbow": "right_shoulder",
    "left_wrist": "left_elbow",
    "right_wrist": "right_elbow",
    "jaw": "head",
    "left_eye": "head",
    "right_eye": "head",
    **{
        f"{side}_{finger}{bone}": f"{side}_{finger}{bone - 1}" if bone > 1 else f"{side}_wrist"
        for side in SIDES
        for finger in FINGERS
        for bone in (1, 2, 3)
    },
}

JOINT_NAMES = tuple(_PARENT_NAMES)
JOINT = {name: index for index, name in enumerate(JOINT_NAMES)}  # From name to index.
PARENTS = tuple(-1 if parent is None else JOINT[parent] for parent in _PARENT_NAMES.values())


def get_subtree(*roots: str) -> list[int]:
    """Return the sorted indices of the joints named in `roots` and of all their descendants."""
    subtree = {JOINT[root] for root in roots}
    for joint, parent in enumerate(PARENTS):
        if parent in subtree:
            subtree.add(joint)
    return sorted(subtree)

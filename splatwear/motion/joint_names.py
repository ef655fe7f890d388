"""Match the joint names of other tools' skeletons to the standard joints."""

import re
from collections.abc import Sequence

from splatwear.body.skeleton import FINGERS, SIDES

# Joints and their aliases are tried in order, and each source joint is matched once. A "shoulder" is therefore the
# collar only if there is also an "arm", and a "foot" is the toe joint only if there is also an "ankle".
_LIMB_ALIASES = {
    "hip": "upleg upperleg upperleg1 thigh thighbend femur hip",
    "knee": "knee shin calf lowerleg lowerleg1 lowleg tibia leg",
    "ankle": "ankle foot",
    "foot": "toebase toe toes toe0 ball foot",
    "shoulder": "upperarm upperarm1 uparm arm shldr shldrbend humerus shoulder",
    "collar": "collar clavicle shoulder",
    "elbow": "elbow forearm forearmbend lowerarm lowerarm1 lowarm radius",
    "wrist": "wrist hand",
}
# Each finger's alternative name and its index in 3ds Max.
_FINGER_ALIASES = {
    "thumb": ("thumb", 0),
    "index": ("index", 1),
    "middle": ("mid", 2),
    "ring": ("ring", 3),
    "pinky": ("little", 4),
}
_SIDE_BY_WORD = {"l": "left", "left": "left", "r": "right", "right": "right"}
_PREFIX_PATTERN = re.compile(
    r".*[:|]|^(mixamorig\d*|bip\d*|character\d*|[mf]_avg|def|cc_base|j_bip(_c_)?)[ _-]*", re.IGNORECASE
)
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def match_joint_names(names: Sequence[str]) -> dict[str, int]:
    """Map the standard limb, finger, head and neck joints to indices in `names`. Unmatched joints are omitted."""
    unmatched = {_normalize_name(name): index for index, name in reversed(list(enumerate(names)))}
    aliases = {joint: words.split() for joint, words in _LIMB_ALIASES.items()}
    for finger in FINGERS:
        alternative_name, finger_index = _FINGER_ALIASES[finger]
        for bone in (1, 2, 3):
            words = [f"{prefix}{word}{bone}" for prefix in ("", "hand", "f") for word in (finger, alternative_name)]
            aliases[f"{finger}{bone}"] = [*words, f"finger{finger_index}{bone - 1 or ''}"]
    matches = {joint: unmatched[None, joint] for joint in ("head", "neck") if (None, joint) in unmatched}
    # Rigify numbers its neck and head as part of the spine.
    if not matches and (None, "spine6") in unmatched:
        matches["head"] = unmatched[None, "spine6"]
    for side in SIDES:
        for joint, words in aliases.items():
            if word := next((word for word in words if (side, word) in unmatched), None):
                matches[f"{side}_{joint}"] = unmatched.pop((side, word))
    return matches


def _normalize_name(name: str) -> tuple[str | None, str]:
    """Split `name` into its side, if any, and a lowercase remainder without rig prefix or separators."""
    words = [word.lower() for word in _WORD_PATTERN.findall(_PREFIX_PATTERN.sub("", name))]
    side = next((_SIDE_BY_WORD[word] for word in words if word in _SIDE_BY_WORD), None)
    other_words = [word for word in words if word not in _SIDE_BY_WORD]
    # 3ds Max's Finger01 and Finger1 are different joints; elsewhere a leading zero is padding.
    remainder = "".join(str(int(word)) if word.isdigit() and "finger" not in words else word for word in other_words)
    if side is None and (match := re.fullmatch(r"(left|right|l(?!ower)|r(?!oot))(.+)", remainder)):
        return _SIDE_BY_WORD[match[1]], match[2]
    return side, remainder

"""The results and the user-study questions that the papers report. None of these values was measured here."""

from splatwear.evaluation.protocol import PublishedResults

AVATARMIX_RESULTS = PublishedResults(
    "AvatarMix, Table 1",
    {"refined": {"target_dino": 0.883, "head_dino": 0.818, "warp_rmse_tvl1": 0.0175}},
    (
        "The paper's subjects are 110 real scans of THuman2.0, and neither its split nor its pairs are published.",
        "It does not specify the DINO variant, input size, pooling or masking.",
        "It does not specify the matcher, image size or color range of its single warping RMSE, which is not TV-L1's.",
        "Its refiners are adapters on Difix, trained on THuman2.0.",
    ),
)
AVATARMIX_QUESTIONS = {
    "overall": "Which looks most realistic overall?",
    "consistency": "Which looks most alike from every side?",
    "face": "Which best keeps the user's face, with the cleanest neck?",
}

AVATARVTON_RESULTS = PublishedResults(
    "AvatarVTON, Tables I and II",
    {
        "avatar": {"psnr": 21.99, "ssim": 0.924, "lpips": 0.081}
        | {"clip": 0.6374, "subject_consistency": 0.9168, "imaging_quality": 0.5383},
        "baseline": {"psnr": 21.10, "ssim": 0.911, "lpips": 0.090}
        | {"clip": 0.6322, "subject_consistency": 0.9145, "imaging_quality": 0.5007},
        "no_nld": {"clip": 0.6336, "subject_consistency": 0.9165, "imaging_quality": 0.5098},
        "no_rfr": {"clip": 0.6372, "subject_consistency": 0.9151, "imaging_quality": 0.5329},
        "no_adversarial": {"clip": 0.6303, "subject_consistency": 0.9167, "imaging_quality": 0.5118},
        "teacher": {"psnr": 19.43, "ssim": 0.917, "lpips": 0.091, "clip": 0.6312, "subject_consistency": 0.9127},
    },
    (
        "The paper uses three real captures of AvatarReX, with 15 garments and 10 motions that it does not list.",
        "It defers its paired protocol to a supplement, and does not specify the CLIP backbone or the crop.",
        "Its teacher is IDM-VTON, and each garment trains for three hours on a GPU.",
        "Its percentages are given here as fractions.",
    ),
)
AVATARVTON_QUESTIONS = {
    "texture": "Which best keeps the garment's texture?",
    "identity": "Which best keeps the person's identity?",
    "coherence": "Which is steadiest in motion?",
    "overall": "Which looks most realistic overall?",
}

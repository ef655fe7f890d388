# The registry of named models (see RegistryEntry). Those without a revision are bundled in weights/.
# Scores are on held-out subjects, inside the refined region: PSNR in dB, and LPIPS.
compact:
  architecture: Difix's, with 3.0 million parameters and an inpainting head
  sha256: ed124093a1df289e9ff511a6c0ee698d1eb649cfdc3a61e50e3bd933d01fe0e0
  data: 22 synthetic subjects with simulated splat artifacts, at 128 px (configs/compact.yaml)
  licence: Apache-2.0
  note: >-
    A small substitute for Difix, trained on synthetic subjects and on no real person. It is not the paper's model.
  scores: {input_psnr: 24.9, psnr: 26.9, input_lpips: 0.119, lpips: 0.107}

seamfix-compact:
  architecture: SeamFix adapter, with LoRAs of rank 8 and 4
  backbone: compact
  sha256: 4490499a01d2a8c54e8fd1b7663dc0be8c903d2ff02831474c32403592f7c2cc
  data: >-
    Double swaps of 24 synthetic subjects and 12 VALID avatars (Do et al.; glTF conversion by c-frame; MIT), as
    portraits of 128 px (configs/zoo/)
  licence: Apache-2.0
  note: &small >-
    A small model trained on synthetic subjects and on no real person. These are not the paper's weights.
  scores:
    input_psnr: 21.43
    input_lpips: 0.10345
    backbone_psnr: 24.13
    backbone_lpips: 0.09868
    psnr: 25.79
    lpips: 0.05451
    clean_psnr: 38.19
    clean_lpips: 0.00353

fullbodyfix-compact:
  architecture: FullbodyFix adapter, with LoRAs of rank 16 and 4
  backbone: compact
  sha256: dd057ab358d3035fd888c3d300ea016e2828c0464d350e1a46ea554a40c88569
  data: >-
    Double swaps of 24 synthetic subjects and 12 VALID avatars (Do et al.; glTF conversion by c-frame; MIT), as
    full-body images of 176x320 px (configs/zoo/)
  licence: Apache-2.0
  note: *small
  scores:
    input_psnr: 24.82
    input_lpips: 0.07741
    backbone_psnr: 25.67
    backbone_lpips: 0.08537
    psnr: 26.96
    lpips: 0.06198
    clean_psnr: 38.99
    clean_lpips: 0.00476

nvidia/difix:
  architecture: SD-Turbo's UNet inside a skip-connected VAE
  revision: 2b0c6fb5797c26b01154dfdeb19d36e5e2eaf388
  files:
    - vae/config.json
    - vae/diffusion_pytorch_model.safetensors
    - unet/config.json
    - unet/diffusion_pytorch_model.safetensors
    - text_encoder/config.json
    - text_encoder/model.safetensors
    - tokenizer/*
  data: Renders of radiance fields with artifacts, by NVIDIA
  licence: NVIDIA's non-commercial license for Difix, and Stability AI's terms for SD-Turbo
  note: The paper's backbone. Splatwear has not been run on the real files, so it has no checksum or scores for them.

timm/vgg16.tv_in1k:
  architecture: VGG16
  revision: b8d8aa2dd860af9233c8c67385a8097fd6c35d3f
  files: [model.safetensors]
  sha256: 57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8
  data: ImageNet-1k, by torchvision
  licence: BSD-3-Clause
  note: The feature extractor for LPIPS and the Gram loss.

facebook/dinov2-small:
  architecture: ViT-S/14
  revision: ed25f3a31f01632728cabb09d1542f84ab7b0056
  files: [model.safetensors, config.json, preprocessor_config.json]
  sha256: ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1
  data: LVD-142M, by Meta
  licence: Apache-2.0
  note: The feature extractor for part labels and image similarity metrics.

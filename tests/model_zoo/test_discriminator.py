"""AvatarVTON's adversarial losses."""

import torch

from splatwear.model_zoo.avatar_vton.discriminator import Discriminator


def test_discriminator_and_generator_losses_backpropagate_to_disjoint_tensors():
    discriminator = Discriminator(4)
    generated = torch.rand(3, 32, 32, requires_grad=True)
    discriminator_loss, generator_loss = discriminator(torch.rand(3, 32, 32), generated)
    inputs = [generated, *discriminator.parameters()]

    image_gradient, *parameter_gradients = torch.autograd.grad(discriminator_loss, inputs, allow_unused=True)
    assert image_gradient is None
    assert all(gradient is not None for gradient in parameter_gradients)

    image_gradient, *parameter_gradients = torch.autograd.grad(generator_loss, inputs, allow_unused=True)
    assert image_gradient is not None
    assert all(gradient is None for gradient in parameter_gradients)

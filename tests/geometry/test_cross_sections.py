"""Horizontal cross sections of a mesh."""

import torch

from splatwear.geometry.cross_sections import CrossSections, build_tube_mesh, create_azimuth_directions


def test_zero_taper_extends_widest_cone_section_downward():
    directions = create_azimuth_directions(64)
    cone = build_tube_mesh(torch.stack([0.5 * directions + torch.tensor([0, 1.0, 0]), 0.1 * directions]))
    sections = CrossSections.from_mesh(cone, torch.zeros(3), torch.tensor([0.75, 0.25]))
    torch.testing.assert_close(sections.radii, torch.tensor([[0.4], [0.2]]).expand(2, 64))
    torch.testing.assert_close(sections.limit_taper(0).radii, torch.full((2, 64), 0.4))

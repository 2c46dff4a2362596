"""Right answers to primer 2 in another style than the course's. Each stands by itself."""

import math

import torch


def my_turn(a, b, angle):
    arrow = (a + 1j * b) * torch.exp(1j * angle)
    return [arrow.real, arrow.imag]


def my_rope_angles(positions, head_size, theta):
    speeds = [math.exp(-2 * pair * math.log(theta) / head_size) for pair in range(head_size // 2)]
    return torch.einsum("bt,p->btp", positions.float(), torch.tensor(speeds))


def my_rope(x, positions, theta):
    half = x.size(-1) // 2
    speeds = torch.pow(theta, -torch.arange(half) / half).repeat(2)
    angles = positions.unsqueeze(1).unsqueeze(3) * speeds
    quarter_turned = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
    return x * torch.cos(angles) + quarter_turned * torch.sin(angles)

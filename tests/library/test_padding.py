import torch

from tutorial_code.padding import pad_left, positions_from_mask, unpad


def test_the_mask_comes_from_lengths_and_not_from_ids():
    ids, mask = pad_left([[7, 1], [], [7]], pad_id=7)
    assert ids.tolist() == [[7, 1], [7, 7], [7, 7]]
    assert mask.tolist() == [[True, True], [False, False], [False, True]]
    assert unpad(ids, mask) == [[7, 1], [], [7]]


def test_nothing_to_pad():
    assert pad_left([])[0].shape == (0, 0)
    assert pad_left([[], []])[1].shape == (2, 0)


def test_positions_skip_pads_wherever_they_are():
    mask = torch.tensor([[0, 1, 1], [1, 0, 1], [1, 1, 0]])
    assert positions_from_mask(mask).tolist() == [[-1, 0, 1], [0, -1, 1], [0, 1, -1]]
    start = torch.tensor([[5], [0], [2]])
    assert positions_from_mask(mask, start).tolist() == [[-1, 5, 6], [0, -1, 1], [2, 3, -1]]

"""Padded batches and packed rows, and what a patched model did with them."""

import torch

import xops
from tests.patching.models import VOCABULARY, assert_alike, patched, train_steps
from tests.support import draws_for

LENGTH = 24
SPANS = {  # of real tokens, in each row
    "right": [[(0, 24)], [(0, 9)], [(0, 1)], [(0, 17)]],
    "left": [[(0, 24)], [(15, 24)], [(23, 24)], [(7, 24)]],
    "both": [[(2, 24)], [(5, 14)], [(0, 20)], [(7, 19)]],
    "an empty row": [[(0, 13)], [], [(4, 24)], [(0, 24)]],
    "gaps": [[(0, 8), (12, 24)], [(3, 9), (10, 20)], [(0, 24)], [(0, 5)]],
    "one row": [[(3, 19)]],
    "as many tokens as positions": [[(0, 10)], [(0, 14)]],
}


def padded(kind="both", device="cpu", vocabulary=VOCABULARY):
    """No label that counts is predicted from a masked position."""
    mask = torch.zeros(len(SPANS[kind]), LENGTH, dtype=torch.int64, device=device)
    for row, spans in zip(mask, SPANS[kind], strict=True):
        for start, end in spans:
            row[start:end] = 1
    ids = torch.randint(2, vocabulary, mask.shape, device=device) * mask
    follows_a_token = torch.nn.functional.pad(mask[:, :-1], (1, 0))
    labels = ids.where((mask * follows_a_token).bool(), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(device="cpu", lengths=((9, 1, 14), (24,), (3, 21))):
    """`lengths` are those of the sequences in each row."""
    rows = [torch.cat([torch.arange(length) for length in row]) for row in lengths]
    positions = torch.stack(rows).to(device)
    ids = torch.randint(2, VOCABULARY, positions.shape, device=device)
    labels = ids.where(positions > 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def outcomes(model, fusion="padding"):
    """What kept the calls so far from this fusion, with None for those that had it."""
    return {entry.obstacle for entry in xops.report(model).entries if entry.fusion == fusion}


def assert_steps_alike(model, draw, twin=None):
    """`draw` makes a batch. Returns the patched model."""
    twin = twin or patched(model)
    is_fp32 = next(model.parameters()).dtype == torch.float32
    batches = [draw() for _ in range(1 if is_fp32 else draws_for(1))]
    assert_alike(lambda m: train_steps(m, batches), model, twin)
    return twin

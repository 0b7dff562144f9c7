"""The torch.ops.xops.* ops: schemas, reference kernels, fakes and FLOP formulas."""

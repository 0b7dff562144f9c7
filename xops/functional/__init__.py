"""The public functions: autograd and autocast, written once above the ops."""
